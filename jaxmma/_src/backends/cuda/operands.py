"""What the tiled GEMMs of every architecture ask of their operands."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxmma._src.backends.native_quantize import decode
from jaxmma._src.core import codecs
from jaxmma._src.core.formats import Element, ScaleType, ceil_div
from jaxmma._src.core.operand import Operand
from jaxmma._src.core.product import Product

_CHUNK = 16  # Kernels read rows in chunks of this many elements.


def chunked(length: int) -> int:
    return ceil_div(length, _CHUNK) * _CHUNK


def prepare(product: Product) -> Product:
    """Gives the operands the layouts that kernels read fastest, where the contract allows."""

    def prepared(operand: Operand) -> Operand:
        if operand.element is not None and operand.has_known_blocks:
            return operand.padded(_CHUNK)
        if product.fits_bfloat16(operand):
            values = operand.data if operand.is_plain else operand.block_values()
            data = codecs.pad_last(values.astype(jnp.bfloat16), -product.k % 8)
            return Operand(data, post_scale=operand.post_scale, padding=-product.k % 8)
        return operand

    return dataclasses.replace(product, lhs=prepared(product.lhs), rhs=prepared(product.rhs))


def values(operand: Operand, dtype: DTypeLike) -> jax.Array:
    """`data * scales * post_scale`, rounded once."""
    if operand.has_known_blocks:
        return decode(operand, np.dtype(dtype))
    wide = operand.block_values()
    return (wide if operand.post_scale is None else wide * operand.post_scale).astype(dtype)


def require(product: Product, accepts: Callable[[Operand], bool], wanted: str) -> str | None:
    """A refusal that names the first operand that is not as wanted."""
    for side, operand in zip(("lhs", "rhs"), product.operands, strict=True):
        if not accepts(operand):
            return f"needs {wanted}; {side} is {operand.describe()}"
    return None


def is_block_fp8(operand: Operand) -> bool:
    """Whether it is FP8, under one float32 scale for each 128 of K or for all of it."""
    fp8 = operand.element is not None and operand.element.bits == 8
    return fp8 and (operand.has_no_blocks or operand.has_blocks(ScaleType.FLOAT32, 128))


def is_mx(operand: Operand) -> bool:
    return operand.has_blocks(ScaleType.E8M0, 32)


def is_mxfp8(operand: Operand) -> bool:
    has_blocks = is_mx(operand) and operand.block[1] == 1 and operand.post_scale is None
    return has_blocks and operand.element is Element.E4M3


def require_fp8(product: Product) -> str | None:
    return require(product, is_block_fp8, "FP8 elements with float32 scales")


def require_mx(product: Product) -> str | None:
    return require(product, is_mx, "two MX operands")
