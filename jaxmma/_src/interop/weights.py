"""`Weight`: a leaf of the parameters, on its way through the steps that keep it a weight."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmma._src.core.array import QuantizedArray, stored_leaves, swapped
from jaxmma._src.core.hadamard import rotate
from jaxmma._src.core.weight import QuantizedWeight, weight_layout
from jaxmma._src.interop import views
from jaxmma._src.interop.views import Axis, Factor, Untraceable, View
from jaxmma._src.mesh import explicit
from jaxmma._src.mesh.layout import names_in
from jaxmma._src.ops.quantize import dequantize

Quantized = QuantizedArray | QuantizedWeight
Index = int | jax.Array
_STATIC = {"static": True}


@dataclasses.dataclass(frozen=True)
class Storage:
    """How packed matrices, `[*stack, rows, K]` and blocked along K, hold a leaf.

    Attributes:
      stack: The leaf's axes that are the leading ones. `rows` and `k` are likewise.
      dtypes: The leaf's, and then those of the casts that it has been through.
    """

    stack: tuple[int, ...]
    rows: tuple[int, ...]
    k: tuple[int, ...]
    hadamard: int
    dtypes: tuple[np.dtype[Any], ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Weight:
    """What the rewrite holds in place of a weight.

    Attributes:
      value: A float weight as `fn` would have it, or the matrices of a packed one. Those stay as
        they are stored: a transpose, a reshape or a cast changes only `view` or `storage`.
      corner: The index in the leaf of the view's first element, if an observer needs it.
      leaf: The leaf's number.
      selected: The filter's answer. None leaves it to the size of each product.
      view: None for a float weight whose axes could not be traced.
      storage: None for a float weight.
    """

    value: Any
    corner: jax.Array | None
    leaf: int = dataclasses.field(metadata=_STATIC)
    selected: bool | None = dataclasses.field(metadata=_STATIC)
    view: View | None = dataclasses.field(metadata=_STATIC)
    storage: Storage | None = dataclasses.field(metadata=_STATIC)

    @staticmethod
    def of(leaf: jax.Array | Quantized, number: int, selected: bool | None) -> Weight:
        view = views.whole(leaf.shape)
        if isinstance(leaf, QuantizedWeight):
            layout, array = weight_layout(leaf), leaf.array
            stack, k, rows = layout.groups(len(view))
            storage = Storage(stack, rows, k, layout.hadamard, (leaf.dtype,))
        elif isinstance(leaf, QuantizedArray):
            array, blocked = leaf, len(view) + leaf.axis
            others = tuple(axis for axis in range(len(view)) if axis != blocked)
            storage = Storage(others[:-1], others[-1:], (blocked,), 0, (leaf.dtype,))
        else:
            return Weight(leaf, None, number, selected, view, None)
        stored_leaves(array)  # It raises if they do not fit each other.
        return Weight(_matrices(leaf), None, number, selected, view, storage)

    def holding(self, leaf: Quantized, number: int, selected: bool | None) -> Weight:
        """`of` for a leaf whose `type_of` is that of this weight's, so that it needs no check."""
        return Weight(_matrices(leaf), None, number, selected, self.view, self.storage)

    def numbered(self, leaf: int) -> Weight:
        return Weight(self.value, self.corner, leaf, self.selected, self.view, self.storage)

    def replace(self, **changes: Any) -> Weight:
        return Weight(**vars(self) | changes)  # It runs for each weight of each layer.

    def moved(self, axis: Sequence[Factor], index: Index) -> Weight:
        """Moves the corner to a position along a run of factors."""
        corner = self.corner
        if corner is None:
            return self
        for factor in reversed(axis):
            step = np.eye(len(corner), dtype=np.int32)[factor.axis] * factor.stride
            corner, index = corner + jnp.int32(index % factor.size) * step, index // factor.size
        return self.replace(corner=corner)


def type_of(leaf: Quantized) -> Hashable:
    """Equal for leaves that differ only in their values."""
    if isinstance(leaf, QuantizedWeight):
        return weight_layout(leaf), type_of(leaf.array)
    stored, static = leaf.tree_flatten()
    return static, *map(jax.typeof, stored)


def _matrices(leaf: Quantized) -> QuantizedArray:
    array = leaf.array if isinstance(leaf, QuantizedWeight) else leaf
    if array.axis == -2:
        return swapped(array)
    return array[None] if array.tree_flatten()[0][0].ndim == 1 else array


@dataclasses.dataclass(frozen=True)
class Matrices:
    """A packed weight, with the factors of each axis of its array."""

    array: QuantizedArray
    axes: View
    hadamard: int

    @staticmethod
    def of(weight: Weight) -> Matrices:
        """Gives each factor of the stack an axis of its own."""
        view, storage, array = weight.view, weight.storage, weight.value
        assert view is not None and storage is not None
        stack = views.along(view, storage.stack)
        found = jax.tree.leaves(array)[0].shape[:-2]
        shape, rank = tuple(factor.size for factor in stack), len(found)

        def unflattened(x: jax.Array) -> jax.Array:
            rest = [(size,) for size in x.shape[rank:]]
            return explicit.regroup(x, [rank, *[1] * len(rest)], [shape, *rest])

        if found != shape:
            array = jax.tree.map(unflattened, array)
        matrix = views.along(view, storage.rows), views.along(view, storage.k)
        return Matrices(array, (*((factor,) for factor in stack), *matrix), storage.hadamard)

    def led_by(self, axis: Axis) -> Matrices:
        """Makes a run of the stack's factors the first axis."""
        stack = self.axes[:-2]
        if not {*axis} <= {*views.factors(stack)}:
            raise Untraceable("its layers or experts are not leading axes of its matrices")
        target = (axis, *(own for own in stack if own[0] not in axis))

        def moved(x: jax.Array) -> jax.Array:
            rest = views.foreign(x.shape[len(stack) :])
            return views.rearranged(x, (*stack, *rest), (*target, *rest))

        return Matrices(jax.tree.map(moved, self.array), (*target, *self.axes[-2:]), self.hadamard)

    def taken(self, axis: Axis, picks: range | jax.Array, new: Axis) -> Matrices:
        """Picks positions along a run of factors, which `new` then stands for."""
        home = next(i for i, own in enumerate(self.axes) if axis[0] in own)
        own = self.axes[home]
        start = own.index(axis[0])
        if own[start : start + len(axis)] != axis:
            raise Untraceable("an index runs across the axes of its matrices")
        outer, inner = own[:start], own[start + len(axis) :]
        index = _flat_index(views.size_of(outer), views.size_of(axis), views.size_of(inner), picks)
        if home == len(self.axes) - 1:
            unit = max(self.hadamard, 1)
            block = math.lcm(self.array.format.block[1] or 1, unit)
            if not isinstance(index, slice) or index.start % block or index.stop % unit:
                raise Untraceable("an index breaks up its blocks")
        array = self.array[(*[slice(None)] * home, index)]
        axes = views.replaced(self.axes, home, (*outer, *new, *inner))
        return Matrices(array, axes, self.hadamard)

    def spec(self, logical: jax.P, view: View, mesh: jax.sharding.AbstractMesh) -> jax.P:
        """Turns a spec over a view into one over the array, which gives devices whole blocks."""
        entries = views.carried(logical, view, self.axes)
        if sum(bool(names_in(e)) for e in entries) != sum(bool(names_in(e)) for e in logical):
            raise Untraceable("a mesh axis splits it inside an axis of its matrices")
        height, length = (size or 1 for size in self.array.format.block)
        blocks = (*[1] * (len(entries) - 2), height, math.lcm(length, max(self.hadamard, 1)))
        for axis, entry, block in zip(self.axes, entries, blocks, strict=True):
            count = math.prod(mesh.shape[name] for name in names_in(entry))
            if count > 1 and (axis[0].size % count or views.size_of(axis) % (count * block)):
                raise Untraceable("a mesh axis breaks up its blocks")
        return jax.P(*entries)

    def decoded(self, dtypes: Sequence[np.dtype[Any]], view: View) -> jax.Array:
        values = dequantize(self.array, jnp.float32 if self.hadamard else dtypes[0])
        if self.hadamard:
            values = rotate(values, -1, self.hadamard)
        for dtype in dtypes:
            values = values.astype(dtype)
        return views.rearranged(values, self.axes, view)


def _flat_index(
    outer: int, size: int, inner: int, picks: range | jax.Array
) -> slice | jax.Array | np.ndarray[Any, Any]:
    """The index into a flattened `[outer, size, inner]` that picks along its middle axis."""
    if isinstance(picks, range) and outer == 1 and (picks.step == 1 or len(picks) == 1):
        return slice(picks.start * inner, (picks.start + len(picks)) * inner)
    chosen = np.asarray(picks) if isinstance(picks, range) else picks
    if outer == inner == 1:
        return chosen
    starts = chosen[:, None] + np.arange(outer)[:, None, None] * size
    return (starts * inner + np.arange(inner)).reshape(-1)


def decoded(weight: Weight) -> jax.Array:
    """The values that `fn` would have."""
    if weight.storage is None:
        value: jax.Array = weight.value
        return value
    assert weight.view is not None
    return Matrices.of(weight).decoded(weight.storage.dtypes, weight.view)


def with_view(weight: Weight, change: Callable[[View], View]) -> Weight:
    return weight if weight.view is None else weight.replace(view=change(weight.view))


def sliced(weight: Weight, axis: int, start: Index, size: int, step: int = 1) -> Weight:
    """Slices one axis. Of a float weight, only the view and the corner change."""
    if weight.view is None or size == views.size_of(run := weight.view[axis]):
        return weight
    if size == 0:
        raise Untraceable("a slice of it is empty")
    if size == 1 and len(run) > 1:  # It takes one position of each factor in turn.
        inner = views.size_of(run[1:])
        weight = _major_sliced(weight, axis, start // inner, 1, 1)
        return sliced(weight, axis, start % inner, 1)
    inner = views.size_of(run[1:])
    if inner > 1 and not (
        isinstance(start, int) and step == 1 and start % inner == size % inner == 0
    ):
        raise Untraceable("a slice runs across its axes")
    return _major_sliced(weight, axis, start // inner if inner > 1 else start, size // inner, step)


def _major_sliced(weight: Weight, axis: int, start: Index, size: int, step: int) -> Weight:
    assert weight.view is not None
    run = weight.view[axis]
    kept, value = views.sliced(run, size, step), weight.value
    if weight.storage is not None:
        matrices = Matrices.of(weight)
        if isinstance(start, int):
            value = matrices.taken(run[:1], range(start, start + size * step, step), ()).array
        elif run[:1] in matrices.axes[:-2]:
            home = matrices.axes.index(run[:1])
            value = jax.tree.map(
                lambda x: lax.dynamic_slice_in_dim(x, start, size, home), matrices.array
            )
        else:
            value = matrices.taken(run[:1], start + jnp.arange(size), ()).array
    return weight.moved(run[:1], start).replace(
        value=value, view=views.replaced(weight.view, axis, kept)
    )
