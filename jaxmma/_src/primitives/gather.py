"""The primitive for a gather of rows whose transpose is known to be a gather too.

JAX transposes a gather into a scatter, which a GPU does with atomics, in no fixed order. This takes
a linear map together with its transpose, as `jax.custom_derivatives.linear_call` does, and also
works under `vmap`.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.interpreters import ad

from jaxmma._src.backends.cuda import routing as kernels
from jaxmma._src.backends.target import Target
from jaxmma._src.core import group_sums
from jaxmma._src.core.codecs import sum_dtype
from jaxmma._src.core.groups import Groups
from jaxmma._src.core.operand import Operand
from jaxmma._src.core.routing import Routing
from jaxmma._src.primitives import rules
from jaxmma._src.primitives.rules import Aval, Axes, MeshAxes, Tangent, Tree

_Move = Callable[[Any, jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class _Map:
    """A linear map that changes the number of rows, its first axis.

    Attributes:
      forward: Takes the indices and the array.
      backward: Its transpose.
      rows: Of the array, and of the result.
      tree: That of the indices.
      mapped: For each axis that `vmap` has put in front, from the inside: whether the indices have
        it too.
      native: Whether a kernel may copy tokens.
    """

    forward: _Move
    backward: _Move
    rows: tuple[int, int]
    tree: Tree
    native: bool
    mapped: tuple[bool, ...] = ()

    @property
    def transposed(self) -> "_Map":
        return dataclasses.replace(
            self, forward=self.backward, backward=self.forward, rows=self.rows[::-1]
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Combination:
    """Adds up each token's rows, with weights [T, top_k]. A `native` one may call a kernel."""

    routing: Routing
    weights: jax.Array
    native: bool = dataclasses.field(metadata={"static": True})

    def add_up(self, rows: jax.Array) -> jax.Array:
        """[rows, N] -> [T, N], as one map whose transpose writes only its result."""
        moves = Combination.add_up_in_steps, Combination.copy_in_steps
        return _bind(*moves, self, rows, self.weights.shape[0], self.native)

    def copy(self, x: jax.Array) -> jax.Array:
        """Its transpose."""
        moves = Combination.copy_in_steps, Combination.add_up_in_steps
        return _bind(*moves, self, x, self.weights.size, self.native)

    def add_up_in_steps(self, rows: jax.Array) -> jax.Array:
        """Unlike `add_up`, it can be transposed in the weights."""
        results = sum_copies(self.routing.of_choices, rows.astype(sum_dtype(rows)))
        results = results.reshape(*self.weights.shape, rows.shape[1])
        return (results * self.weights.astype(results.dtype)[..., None]).sum(1).astype(rows.dtype)

    def copy_in_steps(self, x: jax.Array) -> jax.Array:
        wide = sum_dtype(x)
        factors = copy_tokens(self.routing.of_choices, self.weights.astype(wide).reshape(-1, 1))
        return (copy_tokens(self.routing, x).astype(wide) * factors).astype(x.dtype)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Copies:
    """A mixture's rows as their tokens x, [T, N], for a quantizer that gathers them as it reads.

    With `weights`, they are the transpose of that `Combination`.
    """

    x: jax.Array
    routing: Routing
    weights: jax.Array | None
    native: bool = dataclasses.field(metadata={"static": True})
    count: ClassVar[int] = 1

    @property
    def shape(self) -> tuple[int, ...]:
        return 1, self.routing.choices.shape[0], self.x.shape[1]

    def values(self) -> list[jax.Array]:
        if self.weights is None:
            return [copy_tokens(self.routing, self.x, self.native)[None]]
        return [Combination(self.routing, self.weights, self.native).copy(self.x)[None]]


def copy_tokens(routing: Routing, x: jax.Array, native: bool = False) -> jax.Array:
    """[T, ...] -> [rows, ...]: each row's token."""
    rows = routing.choices.shape[0]
    return _bind(Routing.copy_tokens, Routing.sum_copies, routing, x, rows, native)


def sum_copies(routing: Routing, rows: jax.Array) -> jax.Array:
    """[rows, ...] -> [T, ...]: the sum of each token's rows."""
    return _bind(Routing.sum_copies, Routing.copy_tokens, routing, rows, routing.places.shape[0])


def copy_to_rows(groups: Groups, owners: jax.Array, x: jax.Array) -> jax.Array:
    """[G, N] -> [rows, N]. `owners` has each row's group, or G or more for a row of zeros."""
    return _bind(_copy_to_rows, _sum_rows, (groups, owners), x, groups.rows)


def _copy_to_rows(indices: tuple[Groups, jax.Array], x: jax.Array) -> jax.Array:
    return x.at[indices[1]].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _sum_rows(indices: tuple[Groups, jax.Array], x: jax.Array) -> jax.Array:
    return group_sums.sum_rows(indices[0], x)


def pad_groups(groups: Groups, x: jax.Array) -> jax.Array:
    """As `Groups.pad_groups`. A GPU can transpose the result at the speed of a copy."""
    return _bind(Groups.pad_groups, Groups.unpad_groups, groups, x, groups.padded_rows)


def columns(operand: Operand) -> Operand:
    """[1, rows, columns] -> plain [1, columns, rows], for a product that contracts the rows."""
    return Operand(_values(operand).mT)


def padded_columns(operand: Operand, groups: Groups) -> Operand:
    """The same with the groups padded."""
    return Operand(pad_groups(groups, _values(operand)[0]).T[None])


def _values(operand: Operand) -> jax.Array:
    values = operand.data if operand.is_plain else operand.block_values()
    return values if operand.post_scale is None else values * operand.post_scale


def _bind(
    forward: _Move, backward: _Move, indices: object, x: jax.Array, rows: int, native: bool = False
) -> jax.Array:
    leaves, tree = jax.tree.flatten(indices)
    out: jax.Array
    (out,) = gather_p.bind(
        x, *leaves, map=_Map(forward, backward, (x.shape[0], rows), tree, native)
    )
    return out


def _types(x: Aval, *indices: Aval, map: _Map) -> list[Aval]:
    axis = len(map.mapped)
    return [rules.result_type((*x.shape[:axis], map.rows[1], *x.shape[axis + 1 :]), x.dtype)]


def _move(x: jax.Array, *indices: jax.Array, map: _Map) -> list[jax.Array]:
    move = map.forward
    for has_indices in map.mapped:
        move = jax.vmap(move, (0 if has_indices else None, 0))
    return [move(map.tree.unflatten(indices), x)]


def _lower(target: Target, x: jax.Array, *indices: jax.Array, map: _Map) -> list[jax.Array]:
    if map.native and not map.mapped:
        own = map.tree.unflatten(indices)
        if map.forward is Routing.copy_tokens and kernels.copies(target, x, own, None):
            return [kernels.copy_tokens(x, own, None)]
        is_weighted = map.forward is Combination.copy_in_steps
        if is_weighted and kernels.copies(target, x, own.routing, own.weights):
            return [kernels.copy_tokens(x, own.routing, own.weights)]

    def move(x: jax.Array) -> jax.Array:
        return _move(x, *indices, map=map)[0]

    if target.platform != "cuda" or target.exporting:
        return [move(x)]
    out = _in_words(move, x) if x.dtype == jnp.uint8 and x.shape[-1] % 4 == 0 else move(x)
    if map.forward is Groups.pad_groups:
        # Or XLA would gather straight into the transposed order, each thread from another row.
        out = with_layout_constraint(out, Layout(tuple(range(out.ndim))))
    return [out]


def _in_words(move: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """Each of XLA's GPU threads moves a few elements, which for bytes is too little."""
    words = move(lax.bitcast_convert_type(x.reshape(*x.shape[:-1], -1, 4), jnp.uint32))
    return lax.bitcast_convert_type(words, jnp.uint8).reshape(*words.shape[:-1], x.shape[-1])


def _batch(args: Sequence[jax.Array], axes: Axes, _: MeshAxes, *, map: _Map) -> rules.Batched:
    has_indices = any(axis is not None for axis in axes[1:])
    count = len(args) if has_indices else 1
    mapped = rules.to_front(args[:count], axes[:count], rules.mapped_size(args, axes))
    map = dataclasses.replace(map, mapped=(*map.mapped, has_indices))
    return gather_p.bind(*mapped, *args[count:], map=map), [0]


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[Tangent], *, map: _Map
) -> rules.Derivative:
    if not all(isinstance(each, ad.Zero) for each in tangents[1:]):  # A combination's weights.
        return rules.jvp_through(functools.partial(_move, map=map), primals, tangents)
    change = ad.instantiate_zeros(tangents[0])
    return gather_p.bind(*primals, map=map), gather_p.bind(change, *primals[1:], map=map)


def _transpose(
    cotangents: Sequence[Tangent], x: object, *indices: jax.Array, map: _Map
) -> list[jax.Array | None]:
    (dy,) = cotangents
    (dx,) = [None] if isinstance(dy, ad.Zero) else gather_p.bind(dy, *indices, map=map.transposed)
    return [dx, *[None] * len(indices)]


gather_p = rules.define("jaxmma_gather", _lower)
gather_p.def_abstract_eval(_types)
rules.def_batching(gather_p, _batch)
ad.primitive_jvps[gather_p] = _jvp
ad.primitive_transposes[gather_p] = _transpose
