"""The tiled product kernels: what each accepts, and the buffers that it needs."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmma._src import codecs
from jaxmma._src.backends.calls import call_product
from jaxmma._src.backends.cuda import availability, tiles
from jaxmma._src.backends.kernel import Kernel, Result, Variant
from jaxmma._src.backends.problem import LONGEST_UNPROMOTED_K, Product, Tolerance
from jaxmma._src.backends.target import Target
from jaxmma._src.formats import ScaleType, ceil_div
from jaxmma._src.operand import Operand

_CHUNK = 16  # Kernels read rows in chunks of this many elements.
_RESCUE_TILE = 128
_NOT_HIGHEST = "FP8 tensor cores keep about 13 bits, too few for precision='highest'"


def _chunked(length: int) -> int:
    return ceil_div(length, _CHUNK) * _CHUNK


def prepare(product: Product) -> Product:
    """Gives the operands the layouts that kernels read fastest, where the contract allows."""

    def prepared(operand: Operand) -> Operand:
        if operand.element is not None and operand.has_standard_blocks:
            extra = -(product.k + operand.padding) % _CHUNK
            data = codecs.pad_last(operand.data, extra * operand.element.bits // 8)
            return dataclasses.replace(operand, data=data, padding=operand.padding + extra)
        if product.fits_bfloat16(operand):
            values = operand.data if operand.is_plain else operand.block_values()
            data = codecs.pad_last(values.astype(jnp.bfloat16), -product.k % 8)
            return Operand(data, outer=operand.outer, padding=-product.k % 8)
        return operand

    return dataclasses.replace(product, lhs=prepared(product.lhs), rhs=prepared(product.rhs))


def require(product: Product, accepts: Callable[[Operand], bool], wanted: str) -> str | None:
    """A refusal that names the first operand that is not as wanted."""
    for side, operand in zip(("lhs", "rhs"), product.operands, strict=True):
        if not accepts(operand):
            return f"needs {wanted}; {side} is {operand.describe()}"
    return None


def _tile_attribute(variant: Variant) -> dict[str, Any]:
    return dict(zip(tiles.Tile._fields, map(np.int32, variant), strict=True))


def _hopper_gemm(
    name: str,
    summary: str,
    run: Callable[[Product, Variant], Result],
    refusal: Callable[[Product], str | None],
    element_bytes: int,
    variants: Callable[[Product], Sequence[tiles.Tile]] = lambda product: tiles.TILES,
) -> Kernel:
    return Kernel(
        name,
        summary,
        unavailable=availability.hopper,
        run=run,
        refusal=refusal,
        variants=variants,
        choose=lambda product, target: tiles.choose(
            variants(product), product.shape, product.k * element_bytes, target.cores
        ),
    )


def _fp8_refusal(product: Product) -> str | None:
    def accepts(operand: Operand) -> bool:
        fp8 = operand.element is not None and operand.element.bits == 8
        return (
            fp8 and operand.has_standard_blocks and operand.scale_type in (None, ScaleType.FLOAT32)
        )

    refusal = require(product, accepts, "FP8 elements with float32 scales")
    return refusal or (_NOT_HIGHEST if product.tolerance is Tolerance.HIGHEST else None)


def _fp8_tiles(product: Product) -> Sequence[tiles.Tile]:
    per_column = product.rhs.scales is not None and product.rhs.block[1] == 1
    return tiles.TILES_WITH_COLUMN_SCALES if per_column else tiles.TILES


def _run_fp8(product: Product, variant: Variant) -> Result:
    return Result(call_product("sm90_fp8", prepare(product), tile=_tile_attribute(variant))[0])


def _fold_refusal(product: Product) -> str | None:
    def accepts(operand: Operand) -> bool:
        return operand.has_standard_blocks and operand.scale_type is ScaleType.E8M0

    refusal = require(product, accepts, "two MX operands")
    return refusal or (_NOT_HIGHEST if product.tolerance is Tolerance.HIGHEST else None)


def _run_fold(product: Product, variant: Variant) -> Result:
    batch, m, n = product.shape
    count = batch * ceil_div(m, _RESCUE_TILE) * ceil_div(n, _RESCUE_TILE)
    rows = batch * (m + n)
    workspace = [
        jax.ShapeDtypeStruct((batch, m, _chunked(product.k)), jnp.uint8),
        jax.ShapeDtypeStruct((batch, n, _chunked(product.k)), jnp.uint8),
        jax.ShapeDtypeStruct((rows * 5,), jnp.float32),  # Each row's summary, then its scale.
        jax.ShapeDtypeStruct((1 + count,), jnp.int32),  # A count, then the flagged tiles.
    ]
    tile = _tile_attribute(variant)
    out, *_, flagged = call_product("sm90_mx_fold", prepare(product), workspace, tile=tile)
    return Result(out, jnp.stack([jnp.int32(count), flagged[0]]))


def _promotes(product: Product) -> bool:
    return product.tolerance is Tolerance.HIGHEST or product.k > LONGEST_UNPROMOTED_K


def _run_bfloat16(product: Product, variant: Variant) -> Result:
    product = prepare(product)
    workspace = [
        jax.ShapeDtypeStruct(
            (0,) if operand.is_plain else (*operand.shape[:2], _chunked(product.k)), jnp.bfloat16
        )
        for operand in product.operands
    ]
    tile = _tile_attribute(variant)
    results = call_product("sm90_bf16", product, workspace, tile=tile, promote=_promotes(product))
    return Result(results[0])


def _decoding_kernel(
    name: str, instruction: str, unavailable: Callable[[Target], str | None]
) -> Kernel:
    def run(product: Product, variant: Variant) -> Result:
        return Result(call_product(name, prepare(product))[0])

    summary = f"decodes tiles to bfloat16 in shared memory, and multiplies them with {instruction}"
    return Kernel(name, summary, unavailable, run)


SM90_FP8 = _hopper_gemm(
    "sm90_fp8",
    "multiplies on the FP8 tensor cores, and scales each 128 of K in float32",
    _run_fp8,
    _fp8_refusal,
    element_bytes=1,
    variants=_fp8_tiles,
)
SM90_MX_FOLD = _hopper_gemm(
    "sm90_mx_fold",
    "folds the MX scales into FP8 elements, multiplies on the FP8 tensor cores, "
    "and computes again any tile where that lost too much",
    _run_fold,
    _fold_refusal,
    element_bytes=1,
)
SM90_BF16 = _hopper_gemm(
    "sm90_bf16",
    "decodes the operands to bfloat16 in one pass, and multiplies on the 16-bit tensor cores",
    _run_bfloat16,
    lambda product: require(product, product.fits_bfloat16, "values that bfloat16 can hold"),
    element_bytes=2,
)
SM90_DECODE = _decoding_kernel("sm90_decode", "wgmma", availability.hopper)
SM80_DECODE = _decoding_kernel("sm80_decode", "mma.sync", availability.portable)
