"""`scaled_dot` and `explain`."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmma._src import canonical, checks, contraction, hooks, seeds
from jaxmma._src.array import QuantizedArray
from jaxmma._src.backends import plan
from jaxmma._src.backends.plan import Plan
from jaxmma._src.backends.problem import Product, Tolerance
from jaxmma._src.backends.target import default_target
from jaxmma._src.canonical import Argument
from jaxmma._src.formats import ScaleType
from jaxmma._src.operand import Operand
from jaxmma._src.primitives import training
from jaxmma._src.primitives.dot import UNPLACED, Layouts, multiply
from jaxmma._src.primitives.sample import sample_seed
from jaxmma._src.recipe import Recipe, operand_formats
from jaxmma._src.sharding import explicit, placement
from jaxmma._src.sharding import product as product_sharding
from jaxmma._src.sharding.layout import UNKNOWN, Layout

_PLAIN = "two plain operands that no recipe quantizes are lax.dot_general"


def scaled_dot(
    lhs: Any,
    rhs: Any,
    dimension_numbers: Any = None,
    precision: Any = None,
    preferred_element_type: Any = None,
    *,
    lhs_scale: Any = None,
    rhs_scale: Any = None,
    recipe: str | Recipe | None = None,
    key: jax.Array | None = None,
    out_sharding: Any = None,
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
      recipe: A `Recipe` or a preset's name: "mxfp8", "mxfp6", "fp8", "nvfp4" or "mxfp4". It
        quantizes the plain operands, here and in the straight-through gradient products.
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
    left, right, call = _parse(
        (lhs, lhs_scale), (rhs, rhs_scale), dimension_numbers, precision, preferred_element_type,
        recipe, key, out_sharding, implementation,
    )  # fmt: skip
    if left.scale_type is None and right.scale_type is None and call.recipe is None:
        return _plain_dot(left.value, right.value, call, precision)
    if implementation != plan.XLA and (reason := _misplaced_blocks(left, right, call)):
        plan.warn_slow_path(reason, stacklevel=2)
    if out_sharding is not None and explicit.mesh_of((left, right)).empty:
        # Only the result is on the mesh, and the operands may be on one device.
        whole = _scaled_dot(left, right, dataclasses.replace(call, out_sharding=None), key)
        return explicit.constrain(whole, out_sharding)
    out: jax.Array = _scaled_dot(left, right, call, key)
    return out


def explain(
    lhs: Any,
    rhs: Any,
    dimension_numbers: Any = None,
    precision: Any = None,
    preferred_element_type: Any = None,
    *,
    lhs_scale: Any = None,
    rhs_scale: Any = None,
    recipe: str | Recipe | None = None,
    key: jax.Array | None = None,
    out_sharding: Any = None,
    implementation: str | None = None,
) -> Plan:
    """Says which kernel `scaled_dot` would run on the default device, and why.

    It takes `scaled_dot`'s arguments. Arrays may be abstract, as `jax.eval_shape` returns them.
    With a recipe, the plan is that of the forward product. On an Explicit mesh, it is that of
    one device's share.

    >>> import jax.numpy as jnp, jaxmma
    >>> q = jaxmma.quantize(jnp.ones((256, 256)), "mxfp8")
    >>> explain(q, q.mT, implementation="xla").kernel
    'xla'
    """
    left, right, call = _parse(
        (lhs, lhs_scale), (rhs, rhs_scale), dimension_numbers, precision, preferred_element_type,
        recipe, key, out_sharding, implementation,
    )  # fmt: skip
    if _scale_types(left, right, call.recipe) == (None, None):
        return Plan(plan.XLA, (), (f"{plan.XLA}: {_PLAIN}",))
    chosen = plan.choose(_local_product(left, right, call), default_target(), call.implementation)
    if reason := _misplaced_blocks(left, right, call):
        chosen = dataclasses.replace(chosen, _reasons=(*chosen._reasons, f"slow path: {reason}"))
    return chosen


@dataclasses.dataclass(frozen=True)
class _Call:
    """The static part of a call, checked."""

    axes: contraction.Contraction
    highest: bool
    dtype: np.dtype[Any]
    implementation: str | hooks.Pin | None
    recipe: Recipe | None
    out_sharding: Any
    layouts: Layouts = UNPLACED


def _parse(
    lhs: tuple[Any, Any],
    rhs: tuple[Any, Any],
    dimension_numbers: Any,
    precision: Any,
    preferred_element_type: Any,
    recipe: Any,
    key: Any,
    out_sharding: Any,
    implementation: str | None,
) -> tuple[Argument, Argument, _Call]:
    checks.implementation(implementation)
    checks.out_sharding(out_sharding)
    if recipe is not None:
        recipe = Recipe.named(recipe)
    if key is not None:
        if recipe is None:
            raise ValueError("key is for a recipe's stochastic rounding; expected None without one")
        checks.key(key)
    left, right = _argument("lhs", *lhs), _argument("rhs", *rhs)
    axes = contraction.parse(tuple(left.value.shape), tuple(right.value.shape), dimension_numbers)
    for name, argument, side in (("lhs", left, axes.lhs), ("rhs", right, axes.rhs)):
        if argument.scale is not None:
            _check_scale_shape(name, argument, side.contracted)
    # Packed rows can be read in place only if their axis is the innermost of the contraction.
    for argument, side in ((right, axes.rhs), (left, axes.lhs)):
        if (blocked := argument.blocked_axis) is not None and blocked in side.contracted:
            axes = axes.ending_with(side.contracted.index(blocked))
            break

    plain = [argument.value for argument in (left, right) if argument.scale_type is None]
    if implementation == "native" and _scale_types(left, right, recipe) == (None, None):
        raise ValueError(f"implementation='native', but {_PLAIN}")
    if preferred_element_type is None:
        dtype = _promoted(plain)
    else:
        dtype = checks.float_dtype("preferred_element_type", preferred_element_type)
    chosen = (
        implementation if implementation == plan.XLA else hooks.pinned_kernel() or implementation
    )
    recipe = recipe if plain else None  # Two constants leave it nothing to do.
    return left, right, _Call(axes, _is_highest(precision), dtype, chosen, recipe, out_sharding)


def _scale_types(
    left: Argument, right: Argument, recipe: Recipe | None
) -> tuple[ScaleType | None, ScaleType | None]:
    """Those of the forward product's operands, after the recipe has quantized the plain ones."""
    formats = (None, None) if recipe is None else operand_formats(recipe)
    lhs, rhs = (None if format is None else format.scale for format in formats)
    return left.scale_type or lhs, right.scale_type or rhs


def _argument(name: str, value: Any, scale: Any) -> Argument:
    if not isinstance(value, QuantizedArray):
        scale = None if scale is None else checks.float_array(f"{name}_scale", scale)
        return Argument(checks.float_array(name, value), scale)
    if scale is not None:
        raise TypeError(f"{name} is {value}, which has its own scales; expected {name}_scale=None")
    checks.dimensions(name, value.shape)
    return Argument(value, None)


def _check_scale_shape(name: str, argument: Argument, contracted: tuple[int, ...]) -> None:
    shape, counts = argument.value.shape, argument.scale.shape

    def fits(axis: int) -> bool:
        size, count = shape[axis], counts[axis]
        return bool(size == count or (axis in contracted and count != 0 and size % count == 0))

    if len(shape) != len(counts) or not all(map(fits, range(len(shape)))):
        raise ValueError(
            f"{name}_scale has shape {counts}; expected {name}'s shape {shape}, with a number of "
            f"blocks that divides the size along each of the contracted axes {contracted}"
        )


def _promoted(plain: list[Any]) -> np.dtype[Any]:
    wide = [x for x in plain if x.dtype.itemsize >= 2]
    return jnp.result_type(*wide) if wide else np.dtype(jnp.bfloat16)


def _is_highest(precision: Any) -> bool:
    if precision is None:
        precision = jax.config.jax_default_matmul_precision or lax.Precision.DEFAULT
    if isinstance(precision, (tuple, list)) and len(precision) == 2:
        return any(map(_is_highest, precision))
    if isinstance(precision, str):
        precision = lax.DotAlgorithmPreset.__members__.get(precision, precision)
    if isinstance(precision, (lax.DotAlgorithm, lax.DotAlgorithmPreset)):
        return precision is not lax.DotAlgorithmPreset.DEFAULT
    try:
        return lax.Precision(precision) is not lax.Precision.DEFAULT
    except (TypeError, ValueError):
        raise ValueError(
            f"precision must be None, 'default', 'high', 'highest' or another value that "
            f"lax.dot_general takes, got {precision!r}"
        ) from None


def _misplaced_blocks(left: Argument, right: Argument, call: _Call) -> str | None:
    fixes = []
    for name, argument, side in (("lhs", left, call.axes.lhs), ("rhs", right, call.axes.rhs)):
        blocked = argument.blocked_axis
        if blocked is not None and side.contracted and blocked != side.contracted[-1]:
            fixes.append(
                f"{name} is blocked along axis {blocked}, but the product runs along axis "
                f"{side.contracted[-1]}; quantize it with axis={side.contracted[-1]}"
            )
    return ". ".join(fixes) or None


def _plain_dot(lhs: Any, rhs: Any, call: _Call, precision: Any) -> jax.Array:
    if lhs.dtype != rhs.dtype or lhs.dtype.itemsize == 1:
        common = _promoted([lhs, rhs])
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


def _layer(
    left: Argument, right: Argument, call: _Call, recipe: Recipe, keyed: bool
) -> tuple[tuple[Operand, ...], training.Layer]:
    arguments = left, right
    sides = map(canonical.recipe_operand, arguments, (call.axes.lhs, call.axes.rhs))
    operands, transposed = zip(*sides, strict=True)
    constant = next((i for i, x in enumerate(arguments) if x.scale_type is not None), None)
    tolerance = Tolerance.of(*_scale_types(left, right, recipe), call.highest)
    dtype = canonical.result_dtype(call.dtype)
    return operands, training.Layer(
        recipe,
        transposed,
        constant,
        keyed,
        tolerance,
        dtype,
        call.implementation,
        layouts=call.layouts,
    )


def _seed(
    operands: tuple[Operand, ...], layer: training.Layer, key: jax.Array | None
) -> jax.Array | None:
    if not layer.recipe.stochastic_gradients or layer.recipe.gradients is None:
        return None
    if key is not None:
        return seeds.from_key(key)
    lhs, rhs = (sample_seed(x.data, layer.layout(side)) for side, x in enumerate(operands))
    return lhs + rhs


def _placed(
    left: Argument, right: Argument, call: _Call
) -> tuple[jax.sharding.AbstractMesh, _Call, Layout]:
    """The mesh, the call with its layouts on that mesh, and the layout of the result."""
    mesh = explicit.mesh_of((left, right))
    if not mesh.explicit_axes:
        return mesh, call, UNKNOWN
    unit = 1 if call.recipe is None else training.longest_block(call.recipe)
    axes, layouts, result = placement.place(mesh, (left, right), call.axes, call.out_sharding, unit)
    return mesh, dataclasses.replace(call, axes=axes, layouts=layouts), result


def _local_product(left: Argument, right: Argument, call: _Call) -> Product:
    """The abstract forward product that a device computes."""
    found = []

    def trace(call: _Call, left: Argument, right: Argument) -> None:
        if call.recipe is None:
            product = canonical.product(left, right, call.axes, call.highest, call.dtype)
        else:
            product = training.forward(*_layer(left, right, call, call.recipe, False))[0]
        found.append(product_sharding.local(product, call.layouts))

    def place(left: Argument, right: Argument) -> None:
        mesh, placed, _ = _placed(left, right, call)
        explicit.run(mesh, functools.partial(trace, placed), left, right)

    jax.eval_shape(place, left, right)
    return found[0]


def _multiply(call: _Call, left: Argument, right: Argument, key: jax.Array | None) -> jax.Array:
    if call.recipe is None:
        product = canonical.product(left, right, call.axes, call.highest, call.dtype)
        out, tally = multiply(product, call.implementation, call.layouts)
    else:
        operands, layer = _layer(left, right, call, call.recipe, key is not None)
        out, tally = training.multiply(operands, _seed(operands, layer, key), layer)
    # JAX fails on a callback whose very argument a checkpoint policy has saved.
    hooks.report_rescues(tally + 0)
    return call.axes.arrange(out).astype(call.dtype)


@functools.partial(jax.jit, static_argnums=2, inline=True)
def _scaled_dot(left: Argument, right: Argument, call: _Call, key: jax.Array | None) -> jax.Array:
    mesh, call, layout = _placed(left, right, call)
    out = explicit.run(mesh, functools.partial(_multiply, call), left, right, key)
    return explicit.constrain(explicit.typed(mesh, out, layout), call.out_sharding)
