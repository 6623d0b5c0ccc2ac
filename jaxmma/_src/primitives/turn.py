"""Turns a constant operand for a product that contracts its rows, across its blocks."""

import jax.numpy as jnp
import numpy as np

from jaxmma._src import formats
from jaxmma._src.array import QuantizedArray, assemble
from jaxmma._src.backends.problem import Tolerance
from jaxmma._src.operand import Operand
from jaxmma._src.primitives.quantize import dequantize
from jaxmma._src.sharding.layout import UNKNOWN, Layout


def turned(
    operand: Operand, tolerance: Tolerance, implementation: str | None, layout: Layout = UNKNOWN
) -> Operand:
    """[batch, rows, K] -> [batch, K, rows], decoded by `dequantize` where it has a format.

    `layout` is that of the result.
    """
    outer = operand.outer
    per_row = outer is not None and outer.shape[1] != 1
    q = _as_array(operand, per_row)
    if q is None:
        return operand.canonical((0,), (2,), (1,))
    dtype = np.dtype(jnp.bfloat16 if tolerance is Tolerance.LOOSE else jnp.float32)
    return Operand(
        dequantize(q.mT, dtype, implementation, layout), outer=None if per_row else outer
    )


def _as_array(operand: Operand, per_row: bool) -> QuantizedArray | None:
    """The operand without a whole matrix's scale, which can still multiply the accumulators."""
    batch, rows, k = operand.shape
    scales = operand.scales
    if scales is None:
        scales = operand.outer if per_row else jnp.ones((batch, rows, 1), jnp.float32)
        format = formats.with_encoding(operand.element, formats.ScaleType.FLOAT32, (1, None))
    elif per_row:
        return None
    else:
        format = formats.with_encoding(operand.element, operand.scale_type, operand.block[1:])
    if format is None or operand.padding != formats.padding_for(format, k):
        return None
    one = jnp.ones(batch, jnp.float32) if formats.has_tensor_scale(format) else None
    return assemble(format, -1, operand.padding, operand.data, scales, one)
