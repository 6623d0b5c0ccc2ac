"""Hopper's GEMM for MXFP8 whose blocks mostly share their scales (ffi/cuda/sm90/mx_scales.h)."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxmma._src.backends.cuda import availability, sm90, tiles
from jaxmma._src.backends.cuda.operands import is_mxfp8, prepare, require
from jaxmma._src.backends.cuda.roles import BLOCK_K
from jaxmma._src.backends.kernel import Fusion, Kernel, Variant
from jaxmma._src.backends.target import Target
from jaxmma._src.core.formats import ceil_div
from jaxmma._src.core.operand import Operand
from jaxmma._src.core.product import Product, Tolerance

WIDTHS = (64, 128, 256)
_ALIGNMENT = 128
_STEPS_PER_WORD = 4


def _refusal(product: Product) -> str | None:
    highest = product.tolerance is Tolerance.HIGHEST
    return require(product, is_mxfp8, "two MXFP8 operands") or (
        sm90.NOT_HIGHEST if highest else None
    )


def _slower(product: Product, target: Target) -> str | None:
    if sm90.shares_scales(product):
        return None
    return "is fast only on the scales that a recipe's quantizer has shared"


def _workspace(product: Product) -> jax.ShapeDtypeStruct:
    """The parts of `MxLayer`."""

    def lines(operand: Operand, block_rows: int) -> int:
        batch, rows, k = operand.shape
        bands, steps = batch * ceil_div(rows, BLOCK_K), ceil_div(k, BLOCK_K)
        block_scales, runs = batch * ceil_div(rows, block_rows) * steps, bands * BLOCK_K * steps
        sizes = 4 * block_scales, 4 * runs, bands * (steps + -steps % _STEPS_PER_WORD)
        return sum(ceil_div(size, _ALIGNMENT) for size in sizes)

    total = sum(lines(lhs, 1) for lhs, _ in (product.operands, *product.terms))
    total += sum(lines(rhs, BLOCK_K) for _, rhs in product.pairs)
    return jax.ShapeDtypeStruct((total, _ALIGNMENT), jnp.uint8)


def _tiles(product: Product) -> list[tiles.Tile]:
    return [tile for tile in tiles.available(product) if tile.width in WIDTHS]


def _choose(product: Product, target: Target) -> Variant:
    return tiles.choose(_tiles(product), sm90.as_computed(product), 1, target.sms)


def _run(product: Product, variant: Variant) -> jax.Array:
    own, tile = sm90.as_computed(product), sm90.tile_attribute(variant, sm90.swaps(product))
    out = sm90.call_tiled("sm90_mxfp8", prepare(own), variant, [_workspace(own)], tile=tile)[0]
    return out.reshape(product.shape)  # The kernel has stored a swapped product transposed.


def _run_layer(product: Product, variant: Variant) -> Sequence[jax.Array]:
    return sm90.call_tiled_layer("sm90_mxfp8", product, variant, _workspace(product))


SM90_MXFP8 = Kernel(
    "sm90_mxfp8",
    "multiplies MXFP8 on the FP8 tensor cores, 128 of K at a time where its blocks share a scale",
    unavailable=availability.hopper,
    run=_run,
    refusal=_refusal,
    slower=_slower,
    variants=_tiles,
    choose=_choose,
    grouped=True,
    fusion=Fusion(sm90.is_mxfp8_layer, _run_layer, tiles.for_layer, tiles.choose_for_layer),
)
