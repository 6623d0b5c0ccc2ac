"""Elements and scales to and from their bits, in plain JAX.

XLA's narrowing casts, `exp2` and division differ between platforms, so this works on bit patterns.
"""

import math
from typing import assert_never

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmma._src.core.formats import Element, ScaleType

INFINITY_BITS = 0x7F800000
_MANTISSA = 0x7FFFFF


def to_bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def from_bits(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def magnitude_bits(x: jax.Array) -> jax.Array:
    """Integers that order like `abs(x)`, with NaN above infinity."""
    return to_bits(x) & 0x7FFFFFFF


def largest_finite(x: jax.Array) -> jax.Array:
    """The largest finite magnitude of each float32 matrix, or zero."""
    bits = magnitude_bits(x)
    return from_bits(jnp.max(jnp.where(bits < INFINITY_BITS, bits, 0), (-2, -1), initial=0))


def power_of_two(exponent: jax.Array) -> jax.Array:
    """2 ** exponent, for exponents from -126 to 127."""
    return from_bits((exponent + 127) << 23)


def divide(x: jax.Array, y: jax.Array) -> jax.Array:
    """The correctly rounded `x / y` for finite x and positive y; subnormals count as zero."""
    x_bits, y_bits = magnitude_bits(x), to_bits(y)
    top, bottom = ((bits & _MANTISSA) | (1 << 23) for bits in (x_bits, y_bits))
    shift = jnp.where(top < bottom, jnp.int32(24), jnp.int32(23))
    # An estimate is off by a few units, so its remainder fits in 32 bits though the terms wrap.
    inverse = 1 / bottom.astype(jnp.float32)
    quotient = (top.astype(jnp.float32) * inverse * power_of_two(shift)).astype(jnp.int32)
    remainder = (top << shift) - quotient * bottom
    step = jnp.round(remainder.astype(jnp.float32) * inverse).astype(jnp.int32)
    twice = 2 * (remainder - step * bottom)
    quotient += step + (twice > bottom).astype(jnp.int32) - (twice < -bottom).astype(jnp.int32)

    exponent = (x_bits >> 23) - (y_bits >> 23) + 150 - shift
    bits = jnp.where(exponent > 254, INFINITY_BITS, ((exponent - 1) << 23) + quotient)
    bits = jnp.where((exponent < 1) | (x_bits >> 23 == 0) | (y_bits >> 23 == 0), 0, bits)
    return from_bits(bits | (to_bits(x) ^ x_bits))


def encode(x: jax.Array, element: Element, noise: jax.Array | None = None) -> jax.Array:
    """Saturates and rounds float32 values to uint8 codes.

    Rounds to nearest even, or away from zero where the discarded fraction exceeds `noise`.
    """
    magnitude = jnp.minimum(jnp.abs(x), element.largest)
    lowest = 1 - element.bias
    exponent = jnp.maximum((to_bits(magnitude) >> 23) - 127, lowest)
    steps = magnitude * power_of_two(element.mantissa_bits - exponent)
    if noise is None:
        rounded = jnp.round(steps).astype(jnp.int32)
    else:
        rounded = steps.astype(jnp.int32) + (steps - jnp.floor(steps) > noise).astype(jnp.int32)
    sign = (to_bits(x) >> 31) & (1 << (element.bits - 1))
    codes: jax.Array = rounded + ((exponent - lowest) << element.mantissa_bits) + sign
    return codes.astype(jnp.uint8)


def nearest(x: jax.Array, element: Element) -> jax.Array:
    """`decode(encode(x))` for float32 values, without the codes."""
    x = jnp.clip(x, -element.largest, element.largest)
    exponent = jnp.maximum((magnitude_bits(x) >> 23) - 127, 1 - element.bias)
    steps = jnp.round(x * power_of_two(element.mantissa_bits - exponent))
    return steps * power_of_two(exponent - element.mantissa_bits)


def decode(codes: jax.Array, element: Element) -> jax.Array:
    """The float32 values of uint8 codes."""
    if element.bits == 8:
        return lax.bitcast_convert_type(codes, element.dtype).astype(jnp.float32)
    # Aligned on the binary point, the fields read as an e4m3 number with another bias.
    sign = 1 << (element.bits - 1)
    wide = (codes & sign) << (8 - element.bits) | (codes & (sign - 1)) << (
        3 - element.mantissa_bits
    )
    return decode(wide, Element.E4M3) * math.ldexp(1, Element.E4M3.bias - element.bias)


def scale_factors(scales: jax.Array, scale_type: ScaleType) -> tuple[jax.Array, ...]:
    """Float32 factors whose product is the value of the stored scales."""
    if scale_type is ScaleType.FLOAT32:
        return (scales,)
    if scale_type is ScaleType.E4M3:
        return (decode(scales, Element.E4M3),)
    if scale_type is not ScaleType.E8M0:
        assert_never(scale_type)
    # Byte 0 is 2^-127, a subnormal that some platforms would flush.
    byte = scales.astype(jnp.int32)
    special = jnp.where(byte == 0, 0.5, jnp.where(byte == 255, jnp.nan, jnp.float32(1)))
    return special, power_of_two(jnp.clip(byte, 1, 254) - 127)


def _regroup_bits(x: jax.Array, bits: int, new_bits: int) -> jax.Array:
    """Reads the last axis as a little-endian stream of fields, and cuts it into new ones."""
    if bits == new_bits:
        return x
    word_bits = math.lcm(bits, new_bits)
    count = word_bits // bits
    words = x.shape[-1] // count
    fields = x.reshape(*x.shape[:-1], words, count).astype(jnp.uint32)
    word = sum((fields[..., i] << (i * bits) for i in range(1, count)), start=fields[..., 0])
    parts = [word >> shift & ((1 << new_bits) - 1) for shift in range(0, word_bits, new_bits)]
    return jnp.stack(parts, -1).astype(jnp.uint8).reshape(*x.shape[:-1], words * len(parts))


def pad_last(x: jax.Array, count: int) -> jax.Array:
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, count)]) if count else x


def pack(codes: jax.Array, element: Element, padding: int = 0) -> jax.Array:
    """Appends `padding` zeros to the last axis, and packs it from the lowest bit up."""
    return _regroup_bits(pad_last(codes, padding), element.bits, 8)


def unpack(data: jax.Array, element: Element, padding: int = 0) -> jax.Array:
    """The inverse of `pack`."""
    codes = _regroup_bits(data, 8, element.bits)
    return codes[..., : codes.shape[-1] - padding]


def sum_dtype(x: jax.Array) -> type[np.floating]:
    """The type in which to add up floats: float32, unless they are wider."""
    return np.float64 if x.dtype == np.float64 else np.float32
