"""Many tokens on a GPU with no GEMM of its own for them: dequantize, then XLA's 16-bit product."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxmma._src.backends.cuda import availability, sm80
from jaxmma._src.backends.cuda.operands import require, values
from jaxmma._src.backends.kernel import Kernel, Variant
from jaxmma._src.backends.xla import chunks
from jaxmma._src.backends.xla.dot import finish
from jaxmma._src.core import codecs
from jaxmma._src.core.formats import Element, ScaleType, ceil_div
from jaxmma._src.core.operand import Operand
from jaxmma._src.core.product import LONGEST_UNPROMOTED_K, Product, Tolerance

BUFFER_BYTES = 2**28  # The most that a decoded operand, or the float32 sums, may take.
_LONGEST_K = BUFFER_BYTES // (2 * chunks.ROWS)
# To fill a GPU, cuBLAS may split K and add the parts in the output's type. So fewer outputs than
# 128 tiles of 128 x 128 are written in float32, which costs them little.
_MANY_OUTPUTS = 2**21

# In float16, a row's largest scale is moved to [2^6, 2^7), where 448 times it is still finite.
# While the others are normal, up to 20 binades below, a value's error is at most 2^-11 of itself
# or, for codes below 1, of its block's scale.
_TOP_EXPONENT = 6
_SMALLEST_SCALE = 2.0**-14


def _fits_bfloat16(product: Product) -> bool:
    return all(map(product.fits_bfloat16, product.operands))


def _fits_float16(operand: Operand) -> bool:
    """Whether it is e4m3 under one level of float32 scales."""
    if operand.element is not Element.E4M3 or not operand.has_known_blocks:
        return False
    blocks = operand.scale_type is ScaleType.FLOAT32 and operand.post_scale is None
    return blocks or operand.scales is None


def _refusal(product: Product) -> str | None:
    if product.tolerance is Tolerance.HIGHEST:
        return "keeps its sums on the tensor cores, too long for precision='highest'"
    if product.k > _LONGEST_K:
        return f"needs K up to {_LONGEST_K}"
    if _fits_bfloat16(product):
        return None
    return require(product, _fits_float16, "values that bfloat16 can hold, or FP8 formats")


def _k_pieces(product: Product) -> int:
    """Tensor cores lose up to about K * 2^-25 of a sum, so pieces of a long K are added apart."""
    longest = LONGEST_UNPROMOTED_K * (2 if product.tolerance is Tolerance.LOOSE else 1)
    return 1 << (ceil_div(max(product.k, 1), longest) - 1).bit_length()


def _writes_result(product: Product) -> bool:
    """Whether XLA's product can round to the result's type itself, which saves a pass."""
    no_post_scale = all(operand.post_scale is None for operand in product.operands)
    return (
        product.dtype == jnp.bfloat16
        and _fits_bfloat16(product)
        and (no_post_scale or product.tolerance is Tolerance.LOOSE)
        and _k_pieces(product) == 1
        and math.prod(product.shape) >= _MANY_OUTPUTS
    )


def _dot(product: Product, dtype: Any) -> jax.Array:
    """Multiplies the operands in a 16-bit type, and scales the float32 sums."""
    pieces = _k_pieces(product)
    padding = -product.k % (8 * pieces) if pieces > 1 else 0
    lhs, rhs = (
        codecs.pad_last(values(dataclasses.replace(x, post_scale=None), dtype), padding).reshape(
            *x.shape[:2], pieces, -1
        )
        for x in product.operands
    )
    sums = lax.dot_general(lhs, rhs, (((3,), (3,)), ((0, 2), (0, 2))), "default", jnp.float32)
    return finish(product, sums.sum(1))


def _normalized(operand: Operand) -> tuple[Operand, jax.Array]:
    """Moves a power of two from each row's scales to a post-scale, and says if that is enough."""
    if operand.scales is None:
        return operand, jnp.bool_(True)
    magnitude = lax.bitcast_convert_type(operand.scales, jnp.int32) & 0x7FFFFFFF
    exponent = (magnitude >> 23) - 127
    counts = (magnitude != 0) & (exponent != 128)  # Zero, NaN and infinity need no range.
    shift = jnp.max(exponent, 2, keepdims=True, where=counts, initial=-127) - _TOP_EXPONENT
    shift = jnp.maximum(shift, -126)
    scales = operand.scales * codecs.power_of_two(-shift)
    fits = jnp.all(jnp.abs(scales) >= _SMALLEST_SCALE, where=counts)
    rows = jnp.repeat(codecs.power_of_two(shift), operand.block[1], axis=1)[:, : operand.shape[1]]
    return dataclasses.replace(operand, scales=scales, post_scale=rows), fits


def _multiply(product: Product) -> jax.Array:
    if _writes_result(product):
        lhs, rhs = (values(operand, jnp.bfloat16) for operand in product.operands)
        return jnp.einsum("bmk,bnk->bmn", lhs, rhs, precision="default")
    return _dot(product, jnp.bfloat16 if _fits_bfloat16(product) else jnp.float16)


def _in_chunks(product: Product) -> jax.Array:
    batch, m, n = product.shape
    if _writes_result(product) and 2 * batch * max(m, n) * product.k <= BUFFER_BYTES:
        return _multiply(product)
    most_rows = BUFFER_BYTES // (2 * product.k)
    return chunks.loop_over_chunks(
        product, _multiply, most_rows, BUFFER_BYTES // (4 * _k_pieces(product))
    )


def _varying_as(model: jax.Array, x: jax.Array) -> jax.Array:
    """Inside `shard_map`, an FFI call's result forgets along which mesh axes it varies."""
    wanted, own = (jax.typeof(each).manual_axis_type.varying for each in (model, x))
    return lax.pcast(x, tuple(sorted(wanted - own)), to="varying") if wanted - own else x


def _run(product: Product, variant: Variant) -> jax.Array:
    product = dataclasses.replace(product, pending=None)
    if _fits_bfloat16(product):
        return _in_chunks(product)
    (lhs, lhs_fits), (rhs, rhs_fits) = map(_normalized, product.operands)
    out: jax.Array = lax.cond(
        lhs_fits & rhs_fits,
        lambda: _varying_as(lhs.data, _in_chunks(dataclasses.replace(product, lhs=lhs, rhs=rhs))),
        lambda: _varying_as(lhs.data, sm80.SM80_DEQUANT_GEMM.run(product, ())),
    )
    return out


# On Hopper. Only the ratios matter elsewhere.
_BYTES_PER_MICROSECOND = 3e6
_FLOPS_PER_MICROSECOND = 7e8
_LAUNCHES = 5


def microseconds(product: Product) -> float:
    """An estimate: a pass over each quantized operand, and a product bound by memory or by MMAs."""
    quantized = [operand for operand in product.operands if not operand.is_plain]
    decoding = sum(operand.data.size + 2 * math.prod(operand.shape) for operand in quantized)
    reading = sum(2 * math.prod(operand.shape) for operand in product.operands)
    flops = 2 * math.prod(product.shape) * product.k
    multiplying = max(reading / _BYTES_PER_MICROSECOND, flops / _FLOPS_PER_MICROSECOND)
    return _LAUNCHES + decoding / _BYTES_PER_MICROSECOND + multiplying


SM80_DEQUANT_DOT = Kernel(
    "sm80_dequant_dot",
    "dequantizes the operands to 16 bits in one pass, and multiplies with lax.dot_general",
    unavailable=availability.portable,
    run=_run,
    refusal=_refusal,
)
