"""Hopper's layers of MXFP4 weights for many FP8 tokens (ffi/cuda/sm90/tile_fold.h)."""

import dataclasses
import functools
from collections.abc import Sequence

import jax

from jaxmma._src.backends.cuda import layers, sm90, stream, stream_tiles, tiles
from jaxmma._src.backends.cuda.roles import BLOCK_K
from jaxmma._src.backends.kernel import Fusion, Variant
from jaxmma._src.backends.target import Target
from jaxmma._src.core.formats import ceil_div
from jaxmma._src.core.product import Product

# The streaming kernel's, for the weights that do not fold exactly.
_EXACT_TILING = stream_tiles.Tiling(width=stream_tiles.FP8_WIDTHS[-1], splits=1)
_DEPTH_BYTES = 256  # For a tile.


def _workspace(product: Product) -> jax.ShapeDtypeStruct:
    """The parts of `FoldedLayer`, and then the streaming kernel's."""
    own = stream.workspace(product, _EXACT_TILING)
    (lines, line), sizes = own.shape, [4]
    for batch, rows, k in (weights.shape for weights in product.weights):
        k_blocks = batch * ceil_div(k, BLOCK_K)
        count = k_blocks * ceil_div(rows, BLOCK_K)
        folded = k_blocks * rows * BLOCK_K if product.groups is None else count * _DEPTH_BYTES
        sizes += folded, count * 4
    lines += sum(ceil_div(size, line) for size in sizes)
    return jax.ShapeDtypeStruct((lines, line), own.dtype)


def _run(product: Product, variant: Variant, quantizes: bool = False) -> Sequence[jax.Array]:
    return layers.call(
        "sm90_mx_fold",
        product,
        tiles.Tile(*variant).height,
        _workspace(product),
        quantizes,
        tile=sm90.tile_attribute(variant),
        tiling=stream.tiling_attribute(_EXACT_TILING, fp8=True),
    )


def _run_simple(product: Product, variant: Variant) -> jax.Array:
    if sm90.folds_stages(product):
        return _run(product, variant)[0]
    return sm90.SM90_MX_FOLD.run(product, variant)


def _tiles(product: Product) -> list[tiles.Tile]:
    if sm90.folds_stages(product):
        return [tiles.FOLDING]
    return tiles.available(product) if product.is_simple else tiles.for_layer(product)


def _choose(product: Product, target: Target) -> Variant:
    return tiles.choose(_tiles(product), product.as_one(), 1, target.sms)


SM90_MX_FOLD = dataclasses.replace(
    sm90.SM90_MX_FOLD,
    run=_run_simple,
    variants=_tiles,
    choose=_choose,
    fusion=Fusion(
        sm90.folds_layer,
        _run,
        _tiles,
        _choose,
        run_quantizing=functools.partial(_run, quantizes=True),
    ),
)
