"""`scaled_dot` and `explain`."""

import dataclasses
import functools
from typing import Any

import jax
from jax import lax
from jax.typing import DTypeLike

from jaxmma._src.backends import planner
from jaxmma._src.backends.planner import Plan
from jaxmma._src.backends.target import default_target, named_target
from jaxmma._src.core.product import Product
from jaxmma._src.core.recipe import Recipe
from jaxmma._src.mesh import explicit
from jaxmma._src.mesh.explicit import OutSharding
from jaxmma._src.mesh.layout import UNKNOWN, Layout, free_devices
from jaxmma._src.ops import canonical, placement, ragged
from jaxmma._src.ops.arguments import (
    Call,
    misplaced_blocks,
    parse_call,
    promoted,
    recipe_product,
    scale_types,
)
from jaxmma._src.ops.canonical import Argument
from jaxmma._src.primitives.dot import bind_dot
from jaxmma._src.primitives.joining import join_batch
from jaxmma._src.primitives.partition import product as product_sharding
from jaxmma._src.primitives.recipe_dot import bind_recipe_dot, forward
from jaxmma._src.primitives.recipe_params import longest_block

_PLAIN = "two plain operands that no recipe quantizes are lax.dot_general"


def scaled_dot(
    lhs: Any,
    rhs: Any,
    dimension_numbers: lax.DotDimensionNumbers | None = None,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    lhs_scale: Any = None,
    rhs_scale: Any = None,
    recipe: str | Recipe | None = None,
    key: jax.Array | None = None,
    out_sharding: OutSharding = None,
    implementation: str | None = None,
) -> jax.Array:
    """Multiplies block-scaled arrays, accumulating in float32.

    Args:
      lhs: A `QuantizedArray`, a float array with `lhs_scale`, or a plain float array.
        Quantize it along the axis that the product contracts.
      rhs: Likewise. Any pair of formats works.
      dimension_numbers: As for `lax.dot_general`. None contracts like `jnp.matmul`.
      precision: Anything above the default selects the contract's "highest" row.
      preferred_element_type: The result's dtype. By default, the promotion of the plain operands
        of 16 bits or more, or bfloat16 if there is none.
      lhs_scale: As for `lax.scaled_dot`: the shape of `lhs`, with one entry for each block along
        the contracted axes.
      rhs_scale: Likewise.
      recipe: A `Recipe`, or a preset's name such as "mxfp8", "fp8" or "nvfp4". It quantizes the
        plain operands, here and in the straight-through gradient products.
      key: A PRNG key for a recipe that rounds gradients stochastically. Without one, the seed
        comes from a sample of the data.
      out_sharding: The result's sharding, as for `lax.dot_general`. Along Auto mesh axes, it is
        a sharding constraint.
      implementation: None for the fastest; "xla" for the portable lowering; "native" to raise
        if no native kernel can serve.

    >>> import jax.numpy as jnp, jaxmma
    >>> w = jaxmma.quantize(jnp.ones((64, 3)), "mxfp4", axis=0)  # [K, N], blocks along K
    >>> scaled_dot(jnp.ones((2, 64), jnp.bfloat16), w)
    Array([[64, 64, 64],
           [64, 64, 64]], dtype=bfloat16)
    """
    left, right, call = parse_call(
        (lhs, lhs_scale), (rhs, rhs_scale), dimension_numbers, precision, preferred_element_type,
        recipe, key, out_sharding, implementation,
    )  # fmt: skip
    _require_a_kernel(left, right, call, implementation)
    if left.scale_type is None and right.scale_type is None and call.recipe is None:
        return _plain_dot(left.value, right.value, call, precision)
    ragged.warn_of_misplaced_blocks(left, right, call)
    if out_sharding is not None and explicit.mesh_of((left, right)).empty:
        # Only the result is on the mesh, and the operands may be on one device.
        whole = _scaled_dot(left, right, dataclasses.replace(call, out_sharding=None), key)
        return explicit.constrain(whole, out_sharding)
    out: jax.Array = _scaled_dot(left, right, call, key)
    return out


def explain(
    lhs: Any,
    rhs: Any,
    dimension_numbers: lax.DotDimensionNumbers | None = None,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    lhs_scale: Any = None,
    rhs_scale: Any = None,
    recipe: str | Recipe | None = None,
    key: jax.Array | None = None,
    out_sharding: OutSharding = None,
    implementation: str | None = None,
    group_sizes: Any = None,
    device: str | None = None,
) -> Plan:
    """Says which kernel `scaled_dot` would run on its arguments' device, and why.

    It takes `scaled_dot`'s arguments. Arrays may be abstract, as `jax.eval_shape` returns them.
    With a recipe, the plan is that of the forward product. On an Explicit mesh, it is that of
    one device's share.

    Args:
      group_sizes: Describes `ragged_scaled_dot` instead. Only its shape matters.
      device: Plans for "cpu" or a GPU such as "NVIDIA H100", which this machine need not have.

    >>> import jax.numpy as jnp, jaxmma
    >>> q = jaxmma.quantize(jnp.ones((256, 256)), "mxfp8")
    >>> explain(q, q.mT, implementation="xla").kernel
    'xla'
    """
    product: Product | None = None
    named = None if device is None else named_target(device)
    if group_sizes is None:
        left, right, call = parse_call(
            (lhs, lhs_scale), (rhs, rhs_scale), dimension_numbers, precision,
            preferred_element_type, recipe, key, out_sharding, implementation,
        )  # fmt: skip
        _require_a_kernel(left, right, call, implementation)
        target = named or default_target((left, right))
        if scale_types(left, right, call.recipe) != (None, None):
            product = _local_product(left, right, call)
    elif any(x is not None for x in (dimension_numbers, lhs_scale, rhs_scale, out_sharding)):
        raise ValueError(
            "group_sizes describes ragged_scaled_dot; expected no dimension_numbers, lhs_scale, "
            "rhs_scale or out_sharding"
        )
    else:
        left, right, _, call = ragged.parse_ragged_call(
            lhs, rhs, group_sizes, precision, preferred_element_type, recipe, key, implementation
        )
        target = named or default_target((left, right))
        product = ragged.abstract_product(left, right, call, target.platform)
    if product is None:
        why = _PLAIN if group_sizes is None else "the product is empty, or in float64"
        return Plan(planner.XLA, (), (f"{planner.XLA}: {why}",))
    chosen = planner.choose(product, target, call.implementation)
    if reason := misplaced_blocks(left, right, call):
        chosen = dataclasses.replace(chosen, _reasons=(*chosen._reasons, f"slow path: {reason}"))
    return chosen


def _require_a_kernel(
    left: Argument, right: Argument, call: Call, implementation: str | None
) -> None:
    if implementation == "native" and scale_types(left, right, call.recipe) == (None, None):
        raise ValueError(f"implementation='native', but {_PLAIN}")


def _plain_dot(
    lhs: jax.Array, rhs: jax.Array, call: Call, precision: lax.PrecisionLike
) -> jax.Array:
    if lhs.dtype != rhs.dtype or lhs.dtype.itemsize == 1:
        common = promoted([lhs, rhs])
        lhs, rhs = lhs.astype(common), rhs.astype(common)
    axes, out_sharding = call.axes, call.out_sharding
    direct = axes.shape == axes.dot_shape and axes.order == tuple(sorted(axes.order))
    if out_sharding is not None:  # JAX applies it only to operands on Explicit axes.
        mesh = explicit.mesh_of((lhs, rhs))
        direct = direct and not (mesh.empty or mesh.auto_axes)
    out = lax.dot_general(
        lhs,
        rhs,
        axes.dimension_numbers,
        precision,
        call.dtype,
        out_sharding=out_sharding if direct else None,
    )
    return out if direct else explicit.constrain(axes.arrange(out), out_sharding)


def _placed(
    left: Argument, right: Argument, call: Call
) -> tuple[jax.sharding.AbstractMesh, Call, Layout]:
    """The mesh, the call with its layouts on that mesh, and the layout of the result."""
    mesh = explicit.mesh_of((left, right))
    unit = 1 if call.recipe is None else longest_block(call.recipe)
    if not mesh.explicit_axes:
        if free_devices(mesh) > 1:
            axes = placement.with_sequences_apart(left, call.axes, unit)
            call = dataclasses.replace(call, axes=axes)
        return mesh, call, UNKNOWN
    axes, layouts, result = placement.place(mesh, (left, right), call.axes, call.out_sharding, unit)
    return mesh, dataclasses.replace(call, axes=axes, layouts=layouts), result


def _local_product(left: Argument, right: Argument, call: Call) -> Product:
    """The abstract forward product that a device computes."""
    found = []

    def trace(call: Call, left: Argument, right: Argument) -> None:
        if call.recipe is None:
            product = canonical.product(left, right, call.axes, call.highest, call.dtype)
        else:
            product = forward(recipe_product(left, right, call, call.recipe, None))[0]
        found.append(product_sharding.local(join_batch(product)[0], call.layouts))

    def place(left: Argument, right: Argument) -> None:
        mesh, placed, _ = _placed(left, right, call)
        explicit.run(mesh, functools.partial(trace, placed), left, right)

    jax.eval_shape(place, left, right)
    return found[0]


def _bind(call: Call, left: Argument, right: Argument, key: jax.Array | None) -> jax.Array:
    if call.recipe is None:
        product = canonical.product(left, right, call.axes, call.highest, call.dtype)
        out = bind_dot(product, call.implementation, call.layouts)
    else:
        out = bind_recipe_dot(recipe_product(left, right, call, call.recipe, key))
    return call.axes.arrange(out).astype(call.dtype)


@functools.partial(jax.jit, static_argnums=2, inline=True)
def _scaled_dot(left: Argument, right: Argument, call: Call, key: jax.Array | None) -> jax.Array:
    mesh, call, layout = _placed(left, right, call)
    left, right = map(placement.entering, (left, right), call.layouts)
    out = explicit.run(mesh, functools.partial(_bind, call), left, right, key)
    return explicit.constrain(placement.leaving(mesh, out, layout), call.out_sharding)
