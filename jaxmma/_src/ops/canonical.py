"""Reduces `scaled_dot`'s arguments to the canonical product."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmma._src.backends.ffi import WIDE_TYPES
from jaxmma._src.core import checks, codecs
from jaxmma._src.core.array import QuantizedArray, swap_shape_if
from jaxmma._src.core.formats import Element, ScaleType
from jaxmma._src.core.operand import Operand
from jaxmma._src.core.product import Product, Tolerance
from jaxmma._src.ops.contraction import AxisRoles, Contraction

_ELEMENTS = {element.dtype: element for element in Element}
_SCALE_TYPES = {scale_type.dtype: scale_type for scale_type in ScaleType}
_NO_DERIVATIVE = (
    "scaled_dot has no derivative for an operand that comes with lhs_scale or rhs_scale, "
    "nor for its scale"
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Argument:
    """One side of a call: a quantized array, floats with a scale, or plain floats.

    Attributes:
      is_transpose: Whether plain experts are known to lie in memory as [G, N, K].
    """

    value: Any
    scale: Any
    is_transpose: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def blocked_axis(self) -> int | None:
        value = self.value
        return value.ndim + value.axis if isinstance(value, QuantizedArray) else None

    @property
    def scale_type(self) -> ScaleType | None:
        if isinstance(self.value, QuantizedArray):
            return self.value.format.scale
        if self.scale is None:
            return None
        return _SCALE_TYPES.get(self.scale.dtype, ScaleType.FLOAT32)


def product(
    lhs: Argument, rhs: Argument, contraction: Contraction, highest: bool, dtype: np.dtype[Any]
) -> Product:
    return Product(
        _operand(lhs, contraction.lhs),
        _operand(rhs, contraction.rhs),
        Tolerance.of(lhs.scale_type, rhs.scale_type, highest),
        result_dtype(dtype),
    )


def result_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype in WIDE_TYPES else np.dtype(np.float32)


def recipe_operand(argument: Argument, side: AxisRoles) -> tuple[Operand, bool]:
    """An operand for a recipe, and whether it is [batch, K, rows].

    A plain one keeps its innermost axis last, since the quantizer reads either layout in place.
    """
    free, contracted = max(side.free, default=-1), max(side.contracted, default=-1)
    transposed = argument.scale_type is None and free > contracted and not argument.is_transpose
    if transposed:
        side = dataclasses.replace(side, free=side.contracted, contracted=side.free)
    return _operand(argument, side), transposed


def _operand(argument: Argument, side: AxisRoles) -> Operand:
    value = argument.value
    if isinstance(value, QuantizedArray):
        last = value.ndim - 1
        swap = {last: last - 1, last - 1: last} if value.axis == -2 else {}
        batch, free, contracted = ([swap.get(a, a) for a in group] for group in side.groups)
        shards = side.shards and swap_shape_if(side.shards, value.axis)
        return Operand.stored(value).canonical(batch, free, contracted, shards)
    if argument.scale_type is None:
        return Operand(_wide(value)).canonical(*side.groups, side.shards)
    x, scale = checks.constant((value, argument.scale), _NO_DERIVATIVE)
    return _scaled(x, scale, argument.scale_type, side)


def _wide(x: jax.Array) -> jax.Array:
    if x.dtype in WIDE_TYPES:
        return x
    return x.astype(jnp.bfloat16 if x.dtype.itemsize == 1 else jnp.float32)


def _scaled(x: jax.Array, scale: jax.Array, scale_type: ScaleType, side: AxisRoles) -> Operand:
    sizes = zip(x.shape, scale.shape, strict=True)
    block = tuple(size // count if size else 1 for size, count in sizes)
    scales = lax.bitcast_convert_type(scale.astype(scale_type.dtype), scale_type.storage)
    operand = Operand(x, scales, scale_type=scale_type, block=block)
    operand = operand.canonical(*side.groups, side.shards)

    x, element = operand.data, _ELEMENTS.get(x.dtype)
    if element is None:
        return dataclasses.replace(operand, data=_wide(x))
    if element.bits == 8:
        data = lax.bitcast_convert_type(x, jnp.uint8)
    elif element.bits == 4 and x.shape[2] % 2 == 0:  # XLA packs these as we do.
        data = lax.bitcast_convert_type(x.reshape(*x.shape[:2], x.shape[2] // 2, 2), jnp.uint8)
    else:
        element = Element.E4M3
        data = codecs.encode(x.astype(jnp.float32), element)
    return dataclasses.replace(operand, data=data, element=element)
