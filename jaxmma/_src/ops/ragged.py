"""`ragged_scaled_dot`."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxmma._src.backends import planner
from jaxmma._src.backends.xla.tile_loop import loop_over_tiles
from jaxmma._src.core import checks
from jaxmma._src.core.groups import Groups, select_rows
from jaxmma._src.core.operand import Operand
from jaxmma._src.core.product import Product, Side
from jaxmma._src.core.recipe import Recipe
from jaxmma._src.mesh import explicit, internals
from jaxmma._src.mesh.explicit import OutSharding
from jaxmma._src.mesh.layout import segments_for
from jaxmma._src.ops import canonical, placement
from jaxmma._src.ops.arguments import (
    Call,
    misplaced_blocks,
    parse_argument,
    parse_call,
    parse_group_offset,
    recipe_product,
    to_int32,
)
from jaxmma._src.ops.canonical import Argument
from jaxmma._src.ops.contraction import AxisRoles
from jaxmma._src.primitives.dot import bind_dot
from jaxmma._src.primitives.recipe_dot import bind_recipe_dot, forward

_CONTRACT_K = (((1,), (1,)), ((), ()))
_EXPERTS = AxisRoles(batch=(0,), free=(2,), contracted=(1,))


def ragged_scaled_dot(
    lhs: Any,
    rhs: Any,
    group_sizes: Any,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    group_offset: Any = None,
    recipe: str | Recipe | None = None,
    key: jax.Array | None = None,
    out_sharding: OutSharding = None,
    implementation: str | None = None,
) -> jax.Array:
    """Multiplies each group of rows by a matrix of its own, as `lax.ragged_dot` does.

    Args:
      lhs: [M, K], a plain float array or a `QuantizedArray` blocked along K. The first
        `group_sizes[0]` rows are group 0, the next are group 1, and so on.
      rhs: [G, K, N], likewise.
      group_sizes: [G] integers, which may be traced. A negative size counts as zero, and groups
        are cut off at row M.
      precision: As for `scaled_dot`.
      preferred_element_type: As for `scaled_dot`.
      group_offset: The group that `rhs[0]` multiplies: one integer, which may be traced. With it,
        `group_sizes` may have more than G groups, and the rows of the others are zero.
      recipe: As for `scaled_dot`. Each group is quantized as a matrix of its own.
      key: As for `scaled_dot`.
      out_sharding: As for `scaled_dot`.
      implementation: As for `scaled_dot`.

    Returns:
      [M, N]. Rows that belong to no group are zero.

    >>> import jax.numpy as jnp, jaxmma
    >>> experts = jnp.stack([jnp.ones((32, 2)), -jnp.ones((32, 2))])  # [G, K, N]
    >>> w = jaxmma.quantize(experts, "mxfp4", axis=1)
    >>> ragged_scaled_dot(jnp.ones((4, 32), jnp.bfloat16), w, jnp.array([2, 1]))
    Array([[32, 32],
           [32, 32],
           [-32, -32],
           [0, 0]], dtype=bfloat16)
    """
    left, right, sizes, call = parse_ragged_call(
        lhs, rhs, group_sizes, precision, preferred_element_type, recipe, key, implementation,
        has_offset=group_offset is not None,
    )  # fmt: skip
    checks.out_sharding(out_sharding)
    right = dataclasses.replace(right, is_transpose=internals.is_transpose(right.value))
    offset = None if group_offset is None else parse_group_offset(group_offset)
    warn_of_misplaced_blocks(left, right, call)
    if not explicit.mesh_of((left, right, sizes)).empty:  # Or the operands may be on one device.
        call = dataclasses.replace(call, out_sharding=out_sharding)
    return explicit.constrain(
        _ragged_scaled_dot(left, right, sizes, offset, call, key), out_sharding
    )


def warn_of_misplaced_blocks(left: Argument, right: Argument, call: Call) -> None:
    if call.implementation != planner.XLA and (reason := misplaced_blocks(left, right, call)):
        planner.warn_slow_path(reason, stacklevel=3)


def parse_ragged_call(
    lhs: Any,
    rhs: Any,
    group_sizes: Any,
    precision: lax.PrecisionLike,
    preferred_element_type: DTypeLike | None,
    recipe: str | Recipe | None,
    key: jax.Array | None,
    implementation: str | None,
    has_offset: bool = False,
) -> tuple[Argument, Argument, Any, Call]:
    shapes = (parse_argument(*named, None).value.shape for named in (("lhs", lhs), ("rhs", rhs)))
    sizes = _checked_sizes(group_sizes, has_offset, *shapes)
    left, right, call = parse_call(
        (lhs, None), (rhs, None), _CONTRACT_K, precision, preferred_element_type, recipe, key,
        None, implementation,
    )  # fmt: skip
    call = dataclasses.replace(call, axes=dataclasses.replace(call.axes, rhs=_EXPERTS))
    return left, right, sizes, call


def _checked_sizes(
    group_sizes: Any, has_offset: bool, lhs: tuple[int, ...], rhs: tuple[int, ...]
) -> Any:
    """Int32 sizes, after a check of the three shapes."""
    if len(lhs) != 2 or len(rhs) != 3 or lhs[1] != rhs[1]:
        raise checks.ShapeError(f"lhs has shape {lhs} and rhs {rhs}; expected [M, K] and [G, K, N]")
    sizes = group_sizes
    if not isinstance(sizes, (jax.Array, jax.ShapeDtypeStruct)):
        traced = any(isinstance(size, jax.Array) for size in jax.tree.leaves(sizes))
        sizes = jnp.asarray(sizes) if traced else np.asarray(sizes)
    if sizes.shape != rhs[:1] and not (has_offset and sizes.ndim == 1 and sizes.size > rhs[0]):
        raise checks.ShapeError(
            f"group_sizes has shape {sizes.shape}; expected {rhs[:1]}, one for each matrix of rhs, "
            "or more with group_offset"
        )
    if not sizes.size:  # An empty list reads as floats.
        return sizes if isinstance(sizes, jax.ShapeDtypeStruct) else sizes.astype(np.int32)
    if not jnp.issubdtype(sizes.dtype, jnp.integer):
        raise TypeError(f"group_sizes has dtype {sizes.dtype}; expected integers")
    if sizes.dtype == np.int32 or isinstance(sizes, jax.ShapeDtypeStruct):
        return sizes
    if isinstance(sizes, jax.Array):
        return _to_int32_on_device(sizes)
    return to_int32(sizes)


_to_int32_on_device = jax.jit(to_int32, inline=True)  # Or its limits would be copied on each call.


# An empty product uses no argument, but must still run on their devices.
@functools.partial(jax.jit, static_argnums=4, inline=True, keep_unused=True)
def _ragged_scaled_dot(
    left: Argument,
    right: Argument,
    sizes: jax.Array,
    offset: jax.Array | None,
    call: Call,
    key: jax.Array | None,
) -> jax.Array:
    mesh, m = explicit.mesh_of((left, right, sizes)), left.value.shape[0]
    lhs, rhs = (placement.operand_layout(mesh, argument) for argument in (left, right))
    layouts = placement.place_ragged(mesh, lhs, rhs, call.out_sharding)
    if _needs_float64(left, right, call):  # XLA splits it, and leaves no sum undone.
        layouts = tuple(each.leaving(()) for each in layouts)
    call = dataclasses.replace(call, layouts=layouts)
    segments = math.lcm(*(segments_for(mesh, layouts[i], m) for i in (0, 2))) if m != 0 else 1
    left, right = map(placement.entering, (left, right), layouts)
    groups = Groups(sizes, m, segments=segments)
    out = explicit.run(mesh, functools.partial(bind_ragged, call), left, right, groups, key, offset)
    return placement.leaving(mesh, out, layouts[2])


def bind_ragged(
    call: Call,
    left: Argument,
    right: Argument,
    groups: Groups,
    key: jax.Array | None,
    offset: jax.Array | None = None,
) -> jax.Array:
    """The product, within `explicit.run`."""
    (m, _), (count, _, n) = left.value.shape, right.value.shape
    if 0 in (m, *right.value.shape):
        return jnp.zeros_like(jax.tree.leaves(left)[0], call.dtype, (m, n))
    first = None
    if offset is not None:
        first, groups = _from_offset(groups, offset, count)

    def from_first(lhs: Operand) -> Operand:
        return lhs if first is None else select_rows(lhs, lambda x: jnp.roll(x, -first, 1))

    if call.recipe is not None:
        layer = recipe_product(left, right, call, call.recipe, key, groups)
        out = bind_recipe_dot(dataclasses.replace(layer, lhs=from_first(layer.lhs)))[0]
    elif _needs_float64(left, right, call):
        rows = from_first(Operand(left.value.astype(call.dtype)[None])).data[0]
        out = _in_float64(rows, right.value.astype(call.dtype), groups)
    else:
        product = _grouped(left, right, call, groups).map_side(Side.LHS, from_first)
        out = bind_dot(product, call.implementation, call.layouts)[0]
    return (out if first is None else jnp.roll(out, first, 0)).astype(call.dtype)


def _from_offset(groups: Groups, offset: jax.Array, count: int) -> tuple[jax.Array, Groups]:
    """The first row of `count` groups, and them alone. Any that there are not count as empty."""
    firsts, sizes = groups.bounds()
    offset = jnp.clip(to_int32(offset).reshape(()), -count, groups.count)
    own = sizes.at[offset + jnp.arange(count, dtype=jnp.int32)]
    sizes = own.get(mode="fill", fill_value=0, wrap_negative_indices=False)
    first = firsts.at[offset].get(mode="clip", wrap_negative_indices=False)
    return first, dataclasses.replace(groups, sizes=sizes)


def abstract_product(left: Argument, right: Argument, call: Call, platform: str) -> Product | None:
    """The forward product that is planned, which on a CPU is one M tile's. None needs no kernel."""
    (m, _), (count, _, _) = left.value.shape, right.value.shape
    if 0 in (m, *right.value.shape) or _needs_float64(left, right, call):
        return None
    found = []

    def record(product: Product) -> jax.Array:
        found.append(product)
        return jnp.zeros(product.shape, product.dtype)

    def trace(left: Argument, right: Argument) -> jax.Array:
        groups = Groups(jnp.zeros(count, jnp.int32), m)
        if call.recipe is None:
            product = _grouped(left, right, call, groups)
        else:
            product = forward(recipe_product(left, right, call, call.recipe, None, groups))[0]
        return loop_over_tiles(product, record) if platform == "cpu" else record(product)

    jax.eval_shape(lambda *sides: explicit.run(explicit.mesh_of(sides), trace, *sides), left, right)
    return found[0]


def _grouped(left: Argument, right: Argument, call: Call, groups: Groups) -> Product:
    product = canonical.product(left, right, call.axes, call.highest, call.dtype)
    mn_major = not right.is_transpose if right.scale_type is None else None
    experts = dataclasses.replace(product.rhs, mn_major=mn_major)
    return dataclasses.replace(product, rhs=experts, groups=groups)


def _needs_float64(left: Argument, right: Argument, call: Call) -> bool:
    plain = call.recipe is None and left.scale_type is None and right.scale_type is None
    return plain and call.dtype == np.float64


def _in_float64(lhs: jax.Array, rhs: jax.Array, groups: Groups) -> jax.Array:
    """The primitives accumulate in float32, so this masks a whole product for each group."""
    owner = groups.owners()[0][:, None]

    def add_group(out: jax.Array, expert: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        group, weights = expert
        return jnp.where(owner == group, jnp.where(owner == group, lhs, 0) @ weights, out), None

    # This product is empty. Inside `shard_map`, it varies over the same axes as the others.
    zeros = jnp.where(owner < 0, lhs[:, :0] @ rhs[0, :0], 0)
    return lax.scan(add_group, zeros, (jnp.arange(groups.count, dtype=jnp.int32), rhs))[0]
