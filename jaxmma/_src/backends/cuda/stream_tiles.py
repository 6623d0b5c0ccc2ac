"""The cost model that picks the streaming kernel's tiling, and says when a tiled GEMM is faster."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp

from jaxmma._src.backends.cuda import products, sm90
from jaxmma._src.backends.cuda.operands import is_block_fp8, is_mx
from jaxmma._src.backends.cuda.roles import BLOCK_K, Roles
from jaxmma._src.backends.target import Target
from jaxmma._src.core.formats import Element, ceil_div, has_local_scales
from jaxmma._src.core.product import Product, Side

ROWS = 128  # Of the weights, in a tile.
MOST_CTAS = 132
FP8_WIDTHS = (16, 32, 64, 96, 128)
BF16_WIDTHS = (16, 32, 64, 128, 192)
BF16_WIDTHS_FOR_FP4 = (*BF16_WIDTHS, 256)
_ROTATIONS = (16, 32)
_SPLITS = (1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32)


class Tiling(NamedTuple):
    """The tokens in a tile, and the most CTAs that split each tile of an incomplete wave."""

    width: int
    splits: int


def uses_fp8(product: Product) -> bool:
    """Whether the FP8 tensor cores multiply: W8A8 with float32 scales, or W4A8 with MXFP4."""
    x, w, _ = Roles.of(product)
    folds = w.element is Element.E2M1 and is_mx(w) and w.post_scale is None
    fp8_weights = w.element is Element.E4M3 and is_block_fp8(w)
    return x.element is Element.E4M3 and (is_block_fp8(x) or is_mx(x)) and (folds or fp8_weights)


def reads_pending(product: Product) -> bool:
    """Whether the pre-pass makes the activations from their plain, unrotated values."""
    pending = product.pending
    if pending is None:
        return False
    format = None if pending.spec is None else pending.spec.format
    if not pending.rotation:
        return format is None or format.block[0] in (1, None)
    is_local = format is None or (has_local_scales(format) and format.block[0] == 1)
    fits = pending.rotation in _ROTATIONS and pending.values.dtype == jnp.bfloat16
    return is_local and fits and pending.side is Side.LHS


def rotation(product: Product) -> int:
    """The length of the groups that the pre-pass rotates, or 0."""
    return product.pending.rotation if product.pending and reads_pending(product) else 0


def _widths(product: Product) -> Sequence[int]:
    fp4 = Roles.of(product).weights.element is Element.E2M1
    widths = FP8_WIDTHS if uses_fp8(product) else BF16_WIDTHS_FOR_FP4 if fp4 else BF16_WIDTHS
    return widths if product.groups is None else widths[1:]  # 16 is the few-token kernel's.


def samples(product: Product) -> list[Tiling]:
    """Every width, and ways to split K that are even and uneven."""
    widths = _widths(product)
    return [
        *(Tiling(width, 1) for width in widths),
        *(Tiling(widths[i], splits) for i, splits in ((0, 16), (1, 2), (-1, 3))),
    ]


# Times below are in microseconds, fitted on an H100.
_PRE_PASS = 5.0  # With both launches.
_BYTES_PER_MICROSECOND = 2.9e6
_UNEVEN_SPLIT = 2.5  # A CTA then stops between two tiles.
_LONG_RUN_SLOWDOWN = 0.015  # For each 32 K blocks of a CTA: the clock falls, and L2 overflows.
_MOST_SLOWDOWN = 0.2
_POWER_SHARE = 0.3  # Of an idle SM's time, what the others get back as a faster clock.


class _Model:
    """The parts of a product's time that do not depend on the tiling."""

    def __init__(self, product: Product, sms: int) -> None:
        self.product, self.sms = product, min(sms, MOST_CTAS)
        self.roles = x, w, _ = Roles.of(product)
        self.fp8, self.fp4 = uses_fp8(product), w.element is Element.E2M1
        source = x.data if product.pending is None else product.pending.values
        moved = source.size * source.dtype.itemsize + math.prod(x.shape) * (1 if self.fp8 else 2)
        self.pre_pass = _PRE_PASS + moved / _BYTES_PER_MICROSECOND
        self.streaming = _PRE_PASS / 2 + w.data.size / _BYTES_PER_MICROSECOND

    def k_block(self, width: int) -> float:
        """Decoding and multiplying overlap only in part. Wide tiles meet the power limit."""
        if self.fp8:
            return 0.22 + 0.0034 * width if self.fp4 else max(0.2 + 0.0048 * width, 0.55)
        return max((0.26 if self.fp4 else 0.5) + 0.0037 * width, 0.06 + 0.0057 * width)

    def microseconds(self, tiling: Tiling) -> float:
        product, (width, splits) = self.product, tiling
        token_blocks = product.shape[0] * ceil_div(self.roles.tokens, width)
        if product.groups is not None:
            token_blocks = products.likely_m_tiles(product, width)
        tiles = token_blocks * ceil_div(self.roles.rows, ROWS)
        waves, left = divmod(tiles, self.sms)
        k_blocks = ceil_div(product.k, BLOCK_K)
        sharers = min(left * min(splits, ceil_div(k_blocks, 2)), self.sms)

        longest = waves + left / max(sharers, 1)
        if width > 64:
            longest -= _POWER_SHARE * (longest - tiles / self.sms) * (tiles > self.sms / 2)
        longest *= 1 + min(_LONG_RUN_SLOWDOWN * longest * k_blocks / 32, _MOST_SLOWDOWN)
        storing = (waves + (left > 0)) * (0.25 + 0.006 * width)
        busy = self.pre_pass + longest * k_blocks * self.k_block(width) + storing
        adding = 0.0
        if sharers > left:
            others = ceil_div(sharers, left) - (sharers % left == 0)
            adding = 1.2 + width * (0.0075 + 0.0045 * others) + 0.05 * others
            adding += _UNEVEN_SPLIT * (sharers % left != 0)
        return max(busy, self.streaming + storing) + adding

    def best(self) -> Tiling:
        """The earlier one wins a tie."""
        widths = _widths(self.product)
        return min((Tiling(w, splits) for splits in _SPLITS for w in widths), key=self.microseconds)


def choose(product: Product, target: Target) -> Tiling:
    return _Model(product, target.sms).best()


def slower(product: Product, target: Target) -> str | None:
    """Each tile of tokens decodes the weights again, and its scales cost more in a narrow tile."""
    model = _Model(product.as_one(), target.sms)
    if model.microseconds(model.best()) <= sm90.microseconds(product, target.sms):
        return None
    return f"is slower for {model.roles.tokens} tokens than a tiled GEMM"
