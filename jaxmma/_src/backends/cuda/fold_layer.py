"""Hopper's layers of MXFP4 weights for many FP8 tokens (ffi/cuda/sm90/tile_fold.h)."""

import dataclasses
import functools
from collections.abc import Sequence

import jax

from jaxmma._src.backends.cuda import layers, sm90, stream, stream_tiles, tiles
from jaxmma._src.backends.cuda.roles import BLOCK_K
from jaxmma._src.backends.kernel import Fusion, Variant
from jaxmma._src.core.formats import ceil_div
from jaxmma._src.core.product import Product

# The streaming kernel's, for the weights that do not fold exactly.
_EXACT_TILING = stream_tiles.Tiling(width=stream_tiles.FP8_WIDTHS[-1], splits=1)


def _workspace(product: Product) -> jax.ShapeDtypeStruct:
    """A flag, each weight's elements and scales, and then the streaming kernel's."""
    own = stream.workspace(product, _EXACT_TILING)
    (lines, line), sizes = own.shape, [4]
    for batch, rows, k in (weights.shape for weights in product.weights):
        k_blocks = batch * ceil_div(k, BLOCK_K)
        sizes += k_blocks * rows * BLOCK_K, k_blocks * ceil_div(rows, BLOCK_K) * 4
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


SM90_MX_FOLD = dataclasses.replace(
    sm90.SM90_MX_FOLD,
    fusion=Fusion(
        sm90.folds_layer,
        _run,
        tiles.for_layer,
        tiles.choose_for_layer,
        run_quantizing=functools.partial(_run, quantizes=True),
    ),
)
