"""`QuantizedWeight`. Its stored layout is permanent: see docs/formats.md before changing it."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxmma._src.core import checks
from jaxmma._src.core.array import QuantizedArray
from jaxmma._src.core.hadamard import rotate
from jaxmma._src.mesh import explicit

BATCH, CONTRACTED, FREE = "b", "k", "n"
_T = TypeVar("_T")


@dataclasses.dataclass(frozen=True)
class WeightLayout:
    """How a weight of any shape becomes matrices, `[*batch, K, N]`.

    It omits whatever the matrices' shape tells, so it stays true when `scan` or `vmap` takes a
    leading axis, or `shard_map` a part of K or N.

    Attributes:
      axes: The role of each axis, from the first that is not a batch axis: "b", "k" or "n". Axes
        of one role keep their order. K flattens the "k" axes, and N the "n" axes.
      inner_k: The sizes of the "k" axes after the first.
      inner_n: Likewise.
      dtype: The name of the original's dtype.
      hadamard: The length of the blocks of K that `rotate` has turned, or 0 for none.
    """

    axes: str
    inner_k: tuple[int, ...]
    inner_n: tuple[int, ...]
    dtype: str
    hadamard: int = 0

    @staticmethod
    def of(
        shape: Sequence[int],
        dtype: DTypeLike,
        contracted: Iterable[int],
        batch: Iterable[int] = (),
        hadamard: int = 0,
    ) -> WeightLayout:
        """For a leaf of this shape. `batch` has the axes of stacked layers and of experts."""
        named = dict.fromkeys(batch, BATCH) | dict.fromkeys(contracted, CONTRACTED)
        roles = "".join(named.get(axis, FREE) for axis in range(len(shape)))
        k, n = (_having(role, roles, shape) for role in (CONTRACTED, FREE))
        return WeightLayout(roles.lstrip(BATCH), k[1:], n[1:], jnp.dtype(dtype).name, hadamard)

    def __post_init__(self) -> None:
        counts = [max(self.axes.count(role) - 1, 0) for role in (CONTRACTED, FREE)]
        inner = (*self.inner_k, *self.inner_n)
        if not (
            set(self.axes) <= {BATCH, CONTRACTED, FREE}
            and CONTRACTED in self.axes
            and not self.axes.startswith(BATCH)
            and counts == [len(self.inner_k), len(self.inner_n)]
            and all(isinstance(size, int) and size > 0 for size in inner)
            and isinstance(self.hadamard, int)
            and self.hadamard & (self.hadamard - 1) == 0
        ):
            raise ValueError(f"{self.state()} does not describe a QuantizedWeight")
        checks.float_dtype("a QuantizedWeight's dtype", self.dtype)

    def state(self) -> dict[str, Any]:
        """The stored form, which JSON can hold."""
        inner = {"inner_k": list(self.inner_k), "inner_n": list(self.inner_n)}
        return {"axes": self.axes, **inner, "dtype": self.dtype, "hadamard": self.hadamard}

    @staticmethod
    def from_state(state: Mapping[str, Any]) -> WeightLayout:
        inner = tuple(state["inner_k"]), tuple(state["inner_n"])
        return WeightLayout(state["axes"], *inner, state["dtype"], state["hadamard"])

    def roles(self, rank: int) -> str:
        """The role of every axis of a leaf of this rank."""
        return self.axes.rjust(rank, BATCH)

    def groups(self, rank: int) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]:
        """The batch, contracted and free axes of a leaf of this rank."""
        roles = self.roles(rank)
        batch, k, n = (_having(role, roles, range(rank)) for role in (BATCH, CONTRACTED, FREE))
        return batch, k, n

    def leaf_shape(self, matrices: tuple[int, ...]) -> tuple[int, ...]:
        """The original's shape, from that of its matrices."""
        if len(matrices) >= 2 + self.axes.count(BATCH):
            *batch, k, n = matrices
            sizes = {
                BATCH: batch,
                CONTRACTED: [k // math.prod(self.inner_k), *self.inner_k],
                FREE: [n // math.prod(self.inner_n), *self.inner_n] if FREE in self.axes else [],
            }
            whole = (math.prod(sizes[CONTRACTED]), math.prod(sizes[FREE])) == (k, n)
            if whole and k % (self.hadamard or 1) == 0:
                rank = sum(map(len, sizes.values()))
                return tuple(sizes[role].pop(0) for role in self.roles(rank))
        raise ValueError(
            f"matrices of shape {matrices} do not form a QuantizedWeight with {self.state()}. "
            "Only its leading axes of stacked layers or experts can be mapped or scanned."
        )

    def to_matrices(self, leaf: jax.Array) -> jax.Array:
        """Flattens the original to `[*batch, K, N]`. It does not rotate."""
        batch, k, n = self.groups(leaf.ndim)
        runs = [*((axis,) for axis in batch), k, n]
        shapes = [(math.prod(leaf.shape[axis] for axis in run),) for run in runs]
        return explicit.regroup(leaf.transpose(*batch, *k, *n), list(map(len, runs)), shapes)

    def in_stored_basis(self, leaf: jax.Array) -> jax.Array:
        """The matrices that are quantized. Rotated ones are float32, to be rounded only once."""
        matrices = self.to_matrices(leaf)
        return self.rotated(matrices.astype(jnp.float32), -2) if self.hadamard else matrices

    def from_matrices(self, matrices: jax.Array) -> jax.Array:
        """The inverse of `to_matrices`."""
        shape = self.leaf_shape(matrices.shape)
        batch, k, n = self.groups(len(shape))
        shapes = [tuple(shape[axis] for axis in run) for run in (*((a,) for a in batch), k, n)]
        unflattened = explicit.regroup(matrices, [1] * matrices.ndim, shapes)
        return unflattened.transpose(np.argsort((*batch, *k, *n)).tolist())

    def rotated(self, x: jax.Array, axis: int) -> jax.Array:
        """Turns the flattened K axis of activations or of matrices, to or from the stored basis."""
        return rotate(x, axis, self.hadamard) if self.hadamard else x


def _having(role: str, roles: str, entries: Iterable[_T]) -> tuple[_T, ...]:
    return tuple(entry for own, entry in zip(roles, entries, strict=True) if own == role)


@jax.tree_util.register_pytree_with_keys_class
class QuantizedWeight(checks.Packed):
    """A model's parameter in a block-scaled format, as `quantize_weights` makes it.

    It is an immutable pytree. `dequantize` gives it back in its original shape and basis. Leading
    axes that hold stacked layers or experts can be mapped and scanned.
    """

    __slots__ = ("_array", "_layout")

    _array: QuantizedArray
    _layout: WeightLayout

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError("make a QuantizedWeight with jaxmma.quantize_weights")

    @property
    def array(self) -> QuantizedArray:
        """The matrices, `[..., K, N]`, blocked along K. They are rotated if `hadamard` was set."""
        return self._array

    @property
    def shape(self) -> tuple[int, ...]:
        """The original's shape."""
        return self._layout.leaf_shape(self._array.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The original's dtype."""
        return jnp.dtype(self._layout.dtype)

    @property
    def ndim(self) -> int:
        """The number of the original's axes."""
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        """The stored size, scales included."""
        return self._array.nbytes

    def __repr__(self) -> str:
        try:
            shape = ", ".join(map(str, self.shape))
        except (AttributeError, ValueError):  # JAX also builds trees of specs and placeholders.
            shape = "?"
        rotation = f", hadamard={self._layout.hadamard}" if self._layout.hadamard else ""
        return f"QuantizedWeight({self._layout.dtype}[{shape}], {self._array!r}{rotation})"

    def __array__(self, *args: object, **kwargs: object) -> Any:
        raise TypeError(
            "a QuantizedWeight has no implicit values; wrap the function that uses it in "
            "jaxmma.autocast, or call jaxmma.dequantize on it"
        )

    def tree_flatten(self) -> tuple[tuple[QuantizedArray], WeightLayout]:
        return (self._array,), self._layout

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, QuantizedArray]], WeightLayout]:
        return [(_key(self._layout), self._array)], self._layout

    @classmethod
    def tree_unflatten(cls, layout: WeightLayout, children: Sequence[Any]) -> QuantizedWeight:
        return assemble_weight(children[0], layout)

    def __getstate__(self) -> dict[str, Any]:
        return self._layout.state() | {"array": self._array}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._array, self._layout = state["array"], WeightLayout.from_state(state)


@functools.lru_cache(256)
def _key(layout: WeightLayout) -> Any:
    """Orbax stores the keys and no static field, so the key spells the static fields out."""
    k, n = ("x".join(map(str, sizes)) for sizes in (layout.inner_k, layout.inner_n))
    name = f"array_{layout.dtype}_{layout.axes}_k{k}_n{n}_hadamard{layout.hadamard}"
    return jax.tree_util.DictKey(name)


def assemble_weight(array: QuantizedArray, layout: WeightLayout) -> QuantizedWeight:
    """Wraps `[*batch, K, N]` matrices that are blocked along axis -2, unchecked."""
    weight = object.__new__(QuantizedWeight)
    weight._array, weight._layout = array, layout
    return weight


def weight_layout(weight: QuantizedWeight) -> WeightLayout:
    return weight._layout


jax.export.register_pytree_node_serialization(
    QuantizedWeight,
    serialized_name="jaxmma.QuantizedWeight",
    serialize_auxdata=lambda layout: json.dumps(layout.state()).encode(),
    deserialize_auxdata=lambda serialized: WeightLayout.from_state(json.loads(serialized)),
)
