"""Hopper's tiled GEMMs: what each accepts, and the buffers that it needs."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmma._src.backends import debug
from jaxmma._src.backends.cuda import availability, layers, products, tiles
from jaxmma._src.backends.cuda.operands import (
    chunked,
    is_block_fp8,
    is_mx,
    is_mxfp8,
    prepare,
    require,
    require_fp8,
    require_mx,
)
from jaxmma._src.backends.cuda.roles import roles_refusal, shares_activations
from jaxmma._src.backends.cuda.sm80 import DEQUANT_TILE, dequant_gemm
from jaxmma._src.backends.kernel import Fusion, Kernel, Variant
from jaxmma._src.backends.target import Target
from jaxmma._src.core import codecs
from jaxmma._src.core.formats import Element, ceil_div
from jaxmma._src.core.operand import Operand, Sharing
from jaxmma._src.core.product import Product, Side, Tolerance

_FOLDED_ROW_FLOATS = 5  # A row's summary and its scale.
_XLA_PASS = 2  # The microseconds that one of its kernels takes to start.
_FOLDING_SLOWDOWN = 1.15  # Of a GEMM that folds its stages.
_SCANNED_WEIGHTS = 27e6  # In a microsecond, by the pass over their scales.
NOT_HIGHEST = "FP8 tensor cores keep about 13 bits, too few for precision='highest'"


def tile_attribute(variant: Variant, transposed: bool = False) -> dict[str, Any]:
    sizes = dict(zip(tiles.Tile._fields, map(np.int32, variant), strict=True))
    return sizes | {"transposed": transposed}


def call_tiled(
    handler: str,
    product: Product,
    variant: Variant,
    workspace: Sequence[jax.ShapeDtypeStruct] = (),
    **attributes: Any,
) -> Sequence[jax.Array]:
    attributes.setdefault("tile", tile_attribute(variant))
    return products.call(handler, product, tiles.Tile(*variant).height, workspace, **attributes)


def _hopper_gemm(
    name: str,
    summary: str,
    run: Callable[[Product, Variant], jax.Array],
    refusal: Callable[[Product], str | None],
    element_bytes: int,
    reads_unpadded: Callable[[Product], bool] = lambda product: False,
) -> Kernel:
    return Kernel(
        name,
        summary,
        unavailable=availability.hopper,
        run=run,
        refusal=refusal,
        variants=tiles.available,
        choose=lambda product, target: tiles.choose(
            tiles.available(product), product, element_bytes, target.sms
        ),
        grouped=True,
        reads_unpadded=reads_unpadded,
    )


def _fp8_refusal(product: Product) -> str | None:
    return require_fp8(product) or (NOT_HIGHEST if product.tolerance is Tolerance.HIGHEST else None)


def _has_column_scales(product: Product) -> bool:
    return product.rhs.scales is not None and not _has_square_blocks(product.rhs)


def _has_square_blocks(operand: Operand) -> bool:
    return operand.scales is not None and (operand.block[1] > 1 or operand.sharing is Sharing.TILES)


def _has_vector_rows(product: Product, rhs: Operand) -> bool:
    """Whether TMA can store a result's rows."""
    return product.dtype.itemsize == 2 and rhs.shape[1] % 8 == 0


def swaps(product: Product) -> bool:
    """Column scales cost a multiplication for each sum. The transposed product may have none."""
    stores = product.dtype.itemsize == 4 or _has_vector_rows(product, product.rhs)
    fits = stores and (not product.groups or product.is_k_grouped)
    return fits and _has_column_scales(product) and _has_square_blocks(product.lhs)


def as_computed(product: Product) -> Product:
    swapped = dataclasses.replace(product, lhs=product.rhs, rhs=product.lhs)
    return swapped if swaps(product) else product


def _fp8_tiles(product: Product) -> Sequence[tiles.Tile]:
    return tiles.available(product, _has_column_scales(as_computed(product)))


def _choose_fp8(product: Product, target: Target) -> Variant:
    return tiles.choose(_fp8_tiles(product), as_computed(product), 1, target.sms)


def _run_fp8(product: Product, variant: Variant) -> jax.Array:
    own = as_computed(product)
    (matrices, n, k), width = own.rhs.shape, tiles.Tile(*variant).width
    shape = (matrices, ceil_div(k, 128), n + -n % width) if _has_column_scales(own) else (0,)
    workspace, tile = (
        [jax.ShapeDtypeStruct(shape, jnp.float32)],
        tile_attribute(variant, swaps(product)),
    )
    out = call_tiled("sm90_fp8", prepare(own), variant, workspace, tile=tile)[0]
    return out.reshape(product.shape)  # The kernel has stored a swapped product transposed.


def _is_block_e4m3(x: Operand) -> bool:
    return (
        x.element is Element.E4M3
        and is_block_fp8(x)
        and x.scales is not None
        and x.post_scale is None
    )


def _fits_fp8_layer(product: Product, fits_weights: Callable[[Operand], bool]) -> bool:
    return layers.fits(product) and all(
        _is_block_e4m3(lhs) and fits_weights(rhs) and _has_vector_rows(product, rhs)
        for lhs, rhs in product.pairs
    )


def _accepts_fp8_layer(product: Product) -> bool:
    return _fits_fp8_layer(product, lambda w: _is_block_e4m3(w) and _has_square_blocks(w))


def shares_scales(product: Product) -> bool:
    """Whether MXFP8 operands were quantized so that most of their steps are block FP8."""
    own = as_computed(product)
    return bool(own.lhs.sharing) and own.rhs.sharing is Sharing.TILES


def is_mxfp8_layer(product: Product) -> bool:
    """Whether the GEMM for layers takes it. That one never swaps the operands."""
    return layers.fits(product) and all(
        is_mxfp8(lhs) and is_mxfp8(rhs) and _has_vector_rows(product, rhs) and not swaps(product)
        for lhs, rhs in product.pairs
    )


def folds_layer(product: Product) -> bool:
    """Whether a layer's weights are MXFP4, and fit the same GEMM once they are folded."""

    def is_mxfp4(w: Operand) -> bool:
        return w.element is Element.E2M1 and is_mx(w) and w.post_scale is None

    # The streaming kernel must be able to take over.
    can_stream = shares_activations(product) and roles_refusal(product.as_one()) is None
    return can_stream and _fits_fp8_layer(product, is_mxfp4)


def folds_stages(product: Product) -> bool:
    """Whether they are experts, which the GEMM folds as it reads them."""
    return product.groups is not None and folds_layer(product)


def call_tiled_layer(
    handler: str,
    product: Product,
    variant: Variant,
    workspace: jax.ShapeDtypeStruct = layers.NO_BUFFER,
    quantizes: bool = False,
) -> Sequence[jax.Array]:
    """For a layer whose operands are FP8."""
    for side in Side:
        product = product.map_side(side, lambda operand: operand.padded(chunked(1)))
    height, tile = tiles.Tile(*variant).height, tile_attribute(variant)
    return layers.call(handler, product, height, workspace, quantizes, tile=tile)


def _folded(product: Product) -> Sequence[Operand]:
    """Both operands, or only MXFP4 weights beside block FP8. Those nearly always fold exactly."""
    weights = product.rhs
    w4a8 = is_block_fp8(product.lhs) and is_mx(weights) and weights.element is Element.E2M1
    return [weights] if w4a8 and not product.is_k_grouped else product.operands


def _fold_refusal(product: Product) -> str | None:
    folded = _folded(product)
    if not all(map(is_mx, folded)):
        return f"{require_mx(product)}. It also takes block FP8 times MXFP4"
    if any(operand.block[1] != 1 for operand in folded):
        return "needs MX blocks of one row"
    return NOT_HIGHEST if product.tolerance is Tolerance.HIGHEST else None


def _run_fold(product: Product, variant: Variant) -> jax.Array:
    batch, m, n = product.shape
    groups, height = product.groups, DEQUANT_TILE
    if groups is not None:
        height = tiles.Tile(*variant).height
    down = products.most_m_tiles(product, height) * (height // DEQUANT_TILE)
    across = ceil_div(n, DEQUANT_TILE)
    rows = batch * m + (batch if groups is None else groups.count) * n
    length, folds_lhs = chunked(product.k), len(_folded(product)) == 2
    workspace = [
        jax.ShapeDtypeStruct((*product.lhs.shape[:2], length * folds_lhs), jnp.uint8),
        jax.ShapeDtypeStruct((*product.rhs.shape[:2], length), jnp.uint8),
        jax.ShapeDtypeStruct((rows * _FOLDED_ROW_FLOATS,), jnp.float32),
        jax.ShapeDtypeStruct((1 + down * across,), jnp.int32),  # A count, then the flagged tiles.
    ]
    out, *_, flagged = call_tiled("sm90_mx_fold", prepare(product), variant, workspace)
    debug.report_rescues(lambda: jnp.stack([_rows_of_tiles(product) * across, flagged[0]]))
    return out


def _rows_of_tiles(product: Product) -> jax.Array:
    """How many rows of dequant tiles the output has."""
    if product.groups is None:
        return jnp.asarray(products.most_m_tiles(product, DEQUANT_TILE), jnp.int32)
    rows = product.groups.bounds()[1]
    if product.is_k_grouped:
        rows = jnp.where(rows > 0, product.shape[1], 0)
    return jnp.sum(-(-rows // DEQUANT_TILE), dtype=jnp.int32)


def _reads_mn_major(product: Product) -> bool:
    """Whether the GEMM reads plain experts, or both sides of their wgrad, with K first."""
    is_stored_so = product.is_unpadded or (product.rhs.mn_major and not product.is_k_grouped)
    return bool(product.groups and is_stored_so) and product.tolerance is not Tolerance.HIGHEST


def _mn_major(operand: Operand) -> Operand:
    """A plain operand as [matrices, K, rows], in lines of whole vectors."""
    return Operand(codecs.pad_last(operand.data.mT.astype(jnp.bfloat16), -operand.shape[1] % 8))


def _run_bfloat16(product: Product, variant: Variant) -> jax.Array:
    handler, prepared = "sm90_bf16", prepare(product)
    stored = prepared.operands
    if _reads_mn_major(product):
        lhs = _mn_major(product.lhs) if product.is_k_grouped else prepared.lhs
        handler, stored = "sm90_bf16_mn_major", (lhs, _mn_major(product.rhs))
    workspace = [
        jax.ShapeDtypeStruct(
            (0,) if operand.is_plain else (*operand.shape[:2], chunked(product.k)), jnp.bfloat16
        )
        for operand in stored
    ]
    promote = product.tolerance is Tolerance.HIGHEST
    return call_tiled(handler, product, variant, workspace, stored=stored, promote=promote)[0]


SM90_FP8 = Kernel(
    "sm90_fp8",
    "multiplies on the FP8 tensor cores, and scales each 128 of K in float32",
    unavailable=availability.hopper,
    run=_run_fp8,
    refusal=_fp8_refusal,
    variants=_fp8_tiles,
    choose=_choose_fp8,
    grouped=True,
    fusion=Fusion(
        _accepts_fp8_layer,
        functools.partial(call_tiled_layer, "sm90_fp8"),
        tiles.for_layer,
        tiles.choose_for_layer,
        run_quantizing=functools.partial(call_tiled_layer, "sm90_fp8", quantizes=True),
    ),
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
    reads_unpadded=_reads_mn_major,
)
SM90_DEQUANT_GEMM = dequant_gemm("sm90_dequant_gemm", "wgmma", availability.hopper)


def microseconds(product: Product, sms: int) -> float:
    """An estimate for the first of these kernels that takes a product, with its passes."""
    if not product.is_simple:
        is_shared = shares_scales(product) and is_mxfp8_layer(product)
        if SM90_FP8.fuses(product) or folds_layer(product) or is_shared:
            return microseconds(product.as_one(), sms)
        parts = product.parts(product.dtype)
        sums = sum(math.prod(part.shape) for part in parts) * product.dtype.itemsize
        activating = _XLA_PASS + 1.5 * sums / tiles.BYTES_PER_MICROSECOND
        return sum(microseconds(part, sms) for part in parts) + activating * bool(
            product.epilogue.activation
        )
    if folds_stages(product):
        gemm = _FOLDING_SLOWDOWN * tiles.microseconds(product, 1, sms, [tiles.FOLDING])
        return _passes(product, [], 1, 11) + math.prod(product.rhs.shape) / _SCANNED_WEIGHTS + gemm
    if not SM90_FP8.refusal(product):
        widened, size, fixed = list[Operand](), 1, 4
    elif shares_scales(product):
        widened, size, fixed = [], 1, 7
    elif not SM90_MX_FOLD.refusal(product):
        widened, size, fixed = list(_folded(product)), 1, 11
    else:
        widened, size, fixed = [each for each in product.operands if not each.is_plain], 2, 6
    gemm = tiles.microseconds(product, size, sms, tiles.available(product))
    return _passes(product, widened, size, fixed) + gemm


def _passes(product: Product, widened: Sequence[Operand], size: int, fixed: float) -> float:
    """Those that quantize, and that widen some operands to elements of this size."""
    moved = sum(each.data.size + size * math.prod(each.shape) for each in widened)
    if product.pending is not None:
        moved += product.pending.values.size * (product.pending.values.dtype.itemsize + 1)
    return fixed + moved / tiles.BYTES_PER_MICROSECOND
