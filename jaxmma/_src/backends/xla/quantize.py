"""Quantize and dequantize in plain JAX. `ffi/common/scaling.h` has the same arithmetic."""

from typing import Any, assert_never

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmma._src.core import codecs, formats
from jaxmma._src.core.array import QuantizedArray, swap_if
from jaxmma._src.core.formats import Element, Format, ScaleRule
from jaxmma._src.core.operand import Operand
from jaxmma._src.core.product import QuantizeSpec

_SMALLEST_NORMAL = 2.0**-126


def xla_quantize(
    x: jax.Array, tensor_scale: jax.Array | None, seed: jax.Array | None, spec: QuantizeSpec
) -> list[jax.Array]:
    """Returns the stored leaves. `seed` is uint32 [..., 2], one pair for each matrix."""
    format, element = spec.format, spec.format.element
    x = _widen(swap_if(x, spec.axis))
    blocks = _split_blocks(x, format)
    largest_bits = jnp.max(codecs.magnitude_bits(blocks), (-3, -1), keepdims=True, initial=0)
    finite = largest_bits < codecs.INFINITY_BITS
    largest = codecs.from_bits(jnp.where(finite, largest_bits, 0))

    rule = formats.scale_rule(format)
    if rule is ScaleRule.MX:
        exponent = _mx_exponent(largest, element, spec.floor_scales)
        scaled = blocks * codecs.power_of_two(127 - exponent)
        scales = jnp.where(finite, exponent, 255)
    elif rule is ScaleRule.NVFP4:
        if tensor_scale is None:
            tensor_scale = _ratio_or_one(codecs.largest_finite(x), 6 * 448)
        per_matrix = jnp.expand_dims(tensor_scale, (-4, -3, -2, -1))
        scales = _nvfp4_scale(largest, per_matrix, round_up=seed is not None)
        scaled = codecs.divide(blocks, codecs.decode(scales, Element.E4M3) * per_matrix)
        scales = jnp.where(finite, scales, 0x7F)
    elif rule is ScaleRule.FP8:
        if tensor_scale is None:
            scales = _ratio_or_one(largest, element.largest)
        else:
            scales = jnp.expand_dims(tensor_scale, (-4, -3, -2, -1))
        scaled = codecs.divide(blocks, scales)
        scales = jnp.where(finite, scales, jnp.nan)
    else:
        assert_never(rule)

    *leading, row_blocks, height, column_blocks, width = blocks.shape
    scaled = jnp.where(finite, scaled, 0).reshape(
        *leading, row_blocks * height, column_blocks * width
    )
    scaled = scaled[..., : x.shape[-2], :]
    codes = codecs.encode(scaled, element, None if seed is None else _noise(seed, scaled.shape))
    leaves = [codecs.pack(codes, element), scales[..., 0, :, 0].astype(format.scale.storage)]
    if tensor_scale is None or not formats.has_tensor_scale(format):
        return leaves
    return [*leaves, tensor_scale]


def xla_dequantize(q: QuantizedArray, dtype: np.dtype[Any]) -> jax.Array:
    operand = Operand.stored(q)
    if operand.post_scale is None:
        values = operand.block_values()
    elif operand.scales is None:
        values = operand.elements() * operand.post_scale
    else:  # The value is defined as code * (block scale * tensor scale).
        scales = operand.post_scale
        for factor in codecs.scale_factors(operand.scales, q.format.scale):
            scales = factor * scales
        values = operand.elements() * operand.broadcast_scales(scales)
    return swap_if(values.astype(dtype), q.axis)


def _widen(x: jax.Array) -> jax.Array:
    """After a plain cast to float32, XLA may skip the rounding that made x."""
    if x.dtype == jnp.bfloat16:
        return codecs.from_bits(lax.bitcast_convert_type(x, jnp.uint16).astype(jnp.int32) << 16)
    if x.dtype == jnp.float16:
        x = lax.optimization_barrier(x)
    return x.astype(jnp.float32)


def _split_blocks(x: jax.Array, format: Format) -> jax.Array:
    """[..., rows, K] -> [..., row blocks, height, column blocks, width], padded with zeros."""
    *leading, rows, k = x.shape
    row_blocks, column_blocks = formats.scales_shape(format, (rows, k))
    height, width = format.block[0] or rows, format.block[1] or k
    edges = [(0, row_blocks * height - rows), (0, column_blocks * width - k)]
    x = jnp.pad(x, [(0, 0)] * len(leading) + edges)
    return x.reshape(*leading, row_blocks, height, column_blocks, width)


def _ratio_or_one(largest: jax.Array, limit: float) -> jax.Array:
    ratio = codecs.divide(largest, jnp.float32(limit))
    return jnp.where(ratio < _SMALLEST_NORMAL, 1, ratio)


def _mx_exponent(largest: jax.Array, element: Element, floor: bool) -> jax.Array:
    if floor:
        return jnp.maximum((codecs.to_bits(largest) >> 23) - element.max_exponent, 0)
    ratio = largest * np.float32(1 / element.largest)
    return jnp.where(ratio > 2.0**-127, (codecs.to_bits(ratio) + 0x7FFFFF) >> 23, 0)


def _nvfp4_scale(largest: jax.Array, tensor_scale: jax.Array, round_up: bool) -> jax.Array:
    ratio = codecs.divide(largest, 6 * tensor_scale)
    ratio = jnp.where(ratio == 0, 1, jnp.maximum(ratio, 2.0**-9))
    return codecs.encode(ratio, Element.E4M3, jnp.float32(0) if round_up else None)


def _mix(x: jax.Array) -> jax.Array:
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def _noise(seed: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Uniform values in [0, 1), hashed from each element's stored position."""
    row, column = (lax.broadcasted_iota(jnp.uint32, shape, len(shape) + axis) for axis in (-2, -1))
    first, second = (seed[..., i, None, None] for i in range(2))
    bits = _mix((_mix(first + row) ^ second) + (column >> 1) * np.uint32(0x9E3779B9))
    half = jnp.where(column & 1, bits >> 16, bits & 0xFFFF)  # Two columns share a hash.
    return (half.astype(jnp.float32) + 0.5) * 2.0**-16
