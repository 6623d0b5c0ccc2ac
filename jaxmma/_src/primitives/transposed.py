"""Transposes a constant operand, for a product that contracts its rows, across its blocks."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from jaxmma._src.core import formats
from jaxmma._src.core.array import QuantizedArray, assemble
from jaxmma._src.core.operand import Operand
from jaxmma._src.core.product import Tolerance
from jaxmma._src.mesh.layout import UNKNOWN, Layout
from jaxmma._src.primitives.quantize import bind_dequantize


def dequantize_transposed(
    operand: Operand, tolerance: Tolerance, implementation: str | None, layout: Layout = UNKNOWN
) -> Operand:
    """[batch, rows, K] -> [batch, K, rows], dequantized where it has a format.

    `layout` is that of the result.
    """
    post_scale = operand.post_scale
    per_row = post_scale is not None and post_scale.shape[1] != 1
    q = _as_array(operand, per_row)
    if q is None:
        mn_major = None if operand.mn_major is None else not operand.mn_major
        return dataclasses.replace(operand.canonical((0,), (2,), (1,)), mn_major=mn_major)
    dtype = np.dtype(jnp.bfloat16 if tolerance is Tolerance.LOOSE else jnp.float32)
    return Operand(
        bind_dequantize(q.mT, dtype, implementation, layout),
        post_scale=None if per_row else post_scale,
    )


def _as_array(operand: Operand, per_row: bool) -> QuantizedArray | None:
    """The operand without a whole matrix's scale, which can still multiply the accumulators."""
    batch, rows, k = operand.shape
    scales = operand.scales
    if scales is None:
        scales = operand.post_scale if per_row else jnp.ones((batch, rows, 1), jnp.float32)
        format = formats.with_encoding(operand.element, formats.ScaleType.FLOAT32, (1, None))
    elif per_row:
        return None
    else:
        format = formats.with_encoding(operand.element, operand.scale_type, operand.block[1:])
    if format is None or operand.padding != formats.padding_for(format, k):
        return None
    one = jnp.ones(batch, jnp.float32) if formats.has_tensor_scale(format) else None
    return assemble(format, -1, operand.padding, operand.data, scales, one)
