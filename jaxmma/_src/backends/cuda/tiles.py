"""The cost model that picks a tile for the Hopper GEMM (ffi/cuda/sm90/gemm.cuh)."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jaxmma._src.backends.cuda import products
from jaxmma._src.backends.target import Target
from jaxmma._src.core.formats import ceil_div
from jaxmma._src.core.product import Product

_ROWS = 128
LAYER_WIDTHS = (128, 256)


class Tile(NamedTuple):
    """The columns in a CTA's tile, and the number of CTAs that share its rhs."""

    width: int
    cluster: int

    @property
    def height(self) -> int:
        return _ROWS * self.cluster


FOLDING = Tile(256, 1)  # The only one whose stages can be folded.


def available(product: Product, column_scales: bool = False) -> list[Tile]:
    """The tiles that are compiled for a product."""
    if product.groups is None:
        widths: Sequence[int] = (192, 128, 64) if column_scales else (256, 192, 128, 64)
    else:
        widths = (192 if column_scales else 256, 128)
    return [Tile(width, cluster) for width in widths for cluster in (2, 1)]


def for_layer(product: Product) -> list[Tile]:
    """Those for a layer. Half of a gate's tile must be as wide as a block of scales."""
    widths = LAYER_WIDTHS[-1:] if product.epilogue.gated else LAYER_WIDTHS[::-1]
    return [Tile(width, cluster) for width in widths for cluster in (2, 1)]


# Clock cycles of one SM. A step is 128 bytes of K.
_OUTPUTS_PER_CYCLE = 32  # The tensor cores, in one step.
_STEP_OVERHEAD = 60
_L2_BYTES_PER_CYCLE = 40
_STORED_OUTPUTS_PER_CYCLE = 20
_TILE_OVERHEAD = 500

_CYCLES_PER_MICROSECOND = {1: 1230, 2: 1530}  # By the bytes of an element. FP8 promotes each step.
BYTES_PER_MICROSECOND = 2.7e6


def _cycles(tile: Tile, product: Product, steps: int, sms: int) -> float:
    clusters = products.likely_m_tiles(product, tile.height) * ceil_div(
        product.shape[2], tile.width
    )
    waves = ceil_div(clusters, max(sms // tile.cluster, 1))
    outputs = _ROWS * tile.width
    loaded = 128 * (_ROWS + tile.width / tile.cluster)
    step = max(outputs / _OUTPUTS_PER_CYCLE + _STEP_OVERHEAD, loaded / _L2_BYTES_PER_CYCLE)
    return waves * (steps * step + outputs / _STORED_OUTPUTS_PER_CYCLE + _TILE_OVERHEAD)


def choose(tiles: Sequence[Tile], product: Product, element_bytes: int, sms: int) -> Tile:
    """The tile with the least estimated time; the earlier one on a tie."""
    steps = ceil_div(products.likely_k(product) * element_bytes, 128)
    return min(tiles, key=lambda tile: _cycles(tile, product, steps, sms))


def choose_for_layer(product: Product, target: Target) -> Tile:
    return choose(for_layer(product), product.as_one(), 1, target.sms)


def microseconds(product: Product, element_bytes: int, sms: int, tiles: Sequence[Tile]) -> float:
    """The estimated time with the best tile, on an H100 at its power limit."""
    steps = ceil_div(products.likely_k(product) * element_bytes, 128)
    cycles = min(_cycles(tile, product, steps, sms) for tile in tiles)
    read = element_bytes * sum(math.prod(operand.shape) for operand in product.operands)
    return max(cycles / _CYCLES_PER_MICROSECOND[element_bytes], 4 + read / BYTES_PER_MICROSECOND)
