"""The sm_100 and sm_103 product kernels. `ffi/cuda/sm100/problem.h` has the same rules."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxmma._src.backends.cuda import availability, products
from jaxmma._src.backends.cuda.operands import prepare, require, require_fp8, values
from jaxmma._src.backends.kernel import Kernel, Variant
from jaxmma._src.core.formats import Element, ScaleType, ceil_div
from jaxmma._src.core.groups import select_rows
from jaxmma._src.core.operand import Operand
from jaxmma._src.core.product import LONGEST_UNPROMOTED_K, Product, Side, Tolerance

_TILE_ROWS, _TILE_COLUMNS = 128, 4  # Of scales.
_BLOCK_COLUMNS = 256  # Of the output.
_LONGEST_GRID_AXIS = 65535
_GROUP = 8
_SQUARE_BLOCK, _LONGEST_BLOCK_FP8 = 128, 2**27
_MAP_BYTES, _LIST_BYTES_PER_GROUP = 128 * 1024, 512

_NOTHING = jax.ShapeDtypeStruct((0,), jnp.uint8)


class _Instruction(NamedTuple):
    bits: int
    block_length: int


def _instruction(product: Product) -> _Instruction:
    """Narrow elements widen to e4m3, unless both are FP4. Groups have no MXFP4 GEMM."""
    if _is_nvfp4(product.lhs):
        return _Instruction(4, 16)
    fp4 = all(operand.element is Element.E2M1 for operand in product.operands)
    return _Instruction(4 if fp4 and product.groups is None else 8, 32)


def _is_mx(operand: Operand) -> bool:
    """One with row or tensor scales alone gets block scales of one."""
    return operand.has_no_blocks or operand.has_blocks(ScaleType.E8M0, 32)


def _is_nvfp4(operand: Operand) -> bool:
    return operand.element is Element.E2M1 and operand.has_blocks(ScaleType.E4M3, 16)


def _is_block_fp8(product: Product) -> bool:
    return product.lhs.scale_type is ScaleType.FLOAT32


def _has_tiled_scales(product: Product) -> bool:
    return not (_is_block_fp8(product) or product.lhs.is_plain)


def _divides_rows(product: Product) -> bool:
    return product.groups is not None and not product.is_k_grouped


def _group_count(product: Product) -> int:
    """In a dense product, each matrix of the batch is a group."""
    return product.shape[0] if product.groups is None else product.groups.count


def _piece(product: Product) -> int:
    """The length of K that one GEMM takes."""
    return product.k if _is_block_fp8(product) else min(product.k, LONGEST_UNPROMOTED_K)


def _tiled_scales(product: Product, side: Side) -> jax.ShapeDtypeStruct:
    if not _has_tiled_scales(product):
        return _NOTHING
    batch, rows, _ = product.operands[side].shape
    down = ceil_div(rows, _TILE_ROWS)
    if side is Side.LHS and _divides_rows(product):
        down = rows // _TILE_ROWS + _group_count(product)  # Each group starts a row of tiles.
    across = ceil_div(_piece(product), _instruction(product).block_length * _TILE_COLUMNS)
    return jax.ShapeDtypeStruct((batch, down, across, _TILE_ROWS * _TILE_COLUMNS), jnp.uint8)


def _repacked(product: Product, side: Side) -> jax.ShapeDtypeStruct:
    """Room for a widened or padded copy; none if TMA can read the rows as they are."""
    operand, bits = product.operands[side], _instruction(product).bits
    if operand.element is None or (
        operand.element.bits == bits and operand.data.shape[2] % 16 == 0
    ):
        return _NOTHING
    row_bytes = ceil_div(_piece(product) * bits, 128) * 16
    return jax.ShapeDtypeStruct((*operand.shape[:2], row_bytes), jnp.uint8)


def _partial_sums(product: Product) -> jax.ShapeDtypeStruct:
    """Where groups divide K, only one goes on past each cut."""
    batch, m, n = product.shape
    cuts = (product.k - 1) // _piece(product)
    shape = (cuts if product.is_k_grouped else batch, m, n + -n % _GROUP)
    return jax.ShapeDtypeStruct(shape if cuts else (0,), jnp.float32)


def _gemm_list(product: Product) -> jax.ShapeDtypeStruct:
    if product.groups is None and _has_tiled_scales(product):
        return _NOTHING
    size = _MAP_BYTES + _group_count(product) * _LIST_BYTES_PER_GROUP
    return jax.ShapeDtypeStruct((size,), jnp.uint8)


def call(handler: str, product: Product) -> Sequence[jax.Array]:
    """The output, each operand's copy and tiled scales, the sums of K's pieces, and the list."""
    workspace = [room(product, side) for side in Side for room in (_repacked, _tiled_scales)]
    workspace += [_partial_sums(product), _gemm_list(product)]
    return products.call(handler, product, _TILE_ROWS, workspace)


def _shared_refusal(product: Product, columns: int) -> str | None:
    if product.tolerance is Tolerance.HIGHEST:
        return "keeps its sums on the tensor cores, too long for precision='highest'"
    if max(_group_count(product), ceil_div(columns, _BLOCK_COLUMNS)) > _LONGEST_GRID_AXIS:
        return f"needs at most {_LONGEST_GRID_AXIS} matrices, and as many tiles along N"
    return None


def _block_scaled_refusal(product: Product) -> str | None:
    accepts = _is_nvfp4 if _is_nvfp4(product.lhs) else _is_mx
    if refusal := require(product, accepts, "two NVFP4 operands, or MX or row-scaled ones"):
        return refusal
    if any(_tiled_scales(product, side).size >= 2**31 for side in Side):
        return "needs fewer than 2^31 block scales in an operand"
    return _shared_refusal(product, product.shape[2])


def run_block_scaled(handler: str, product: Product, variant: Variant) -> jax.Array:
    return call(handler, product)[0]


def _has_row_blocks(operand: Operand) -> bool:
    return operand.scales is not None and operand.block[1] == 1


def _swaps(product: Product) -> bool:
    """Blocks of one row in rhs cost a multiplication for each sum. The transpose may have none."""
    fits = not (_has_row_blocks(product.lhs) or _divides_rows(product))
    return fits and _has_row_blocks(product.rhs)


def _in_gemm_order(product: Product) -> tuple[Operand, Operand, int]:
    """The operands, and the height of the second one's blocks. The first's are one row high."""
    first, second = product.operands[:: -1 if _swaps(product) else 1]
    return first, second, 1 if _has_row_blocks(second) else _SQUARE_BLOCK


def _fp8_refusal(product: Product) -> str | None:
    if refusal := require_fp8(product):
        return refusal
    first, second, height = _in_gemm_order(product)
    rows = max(first.shape[1], ceil_div(second.shape[1], height))
    if product.k > _LONGEST_BLOCK_FP8 or rows * ceil_div(product.k, _SQUARE_BLOCK) >= 2**31:
        return "needs K up to 2^27, and fewer than 2^31 block scales in a matrix"
    return _shared_refusal(product, second.shape[1])


def _with_blocks(operand: Operand, height: int) -> Operand:
    """Restates square blocks, or none, as blocks of this height."""
    if operand.scales is not None:
        return operand if operand.block[1] == height else select_rows(operand, lambda x: x)
    batch, rows, k = operand.shape
    ones = jnp.ones((batch, ceil_div(rows, height), ceil_div(k, _SQUARE_BLOCK)), jnp.float32)
    block = (1, height, _SQUARE_BLOCK)
    return dataclasses.replace(operand, scales=ones, scale_type=ScaleType.FLOAT32, block=block)


def run_fp8(handler: str, product: Product, variant: Variant) -> jax.Array:
    first, second, height = _in_gemm_order(product)
    lhs, rhs = _with_blocks(first, 1), _with_blocks(second, height)
    out = call(handler, dataclasses.replace(product, lhs=lhs, rhs=rhs))[0]
    return out.mT if _swaps(product) else out


def _bfloat16_refusal(product: Product) -> str | None:
    refusal = require(product, product.fits_bfloat16, "values that bfloat16 can hold")
    return refusal or _shared_refusal(product, product.shape[2])


def run_bfloat16(handler: str, product: Product, variant: Variant) -> jax.Array:
    def decoded(operand: Operand) -> Operand:
        data = values(dataclasses.replace(operand, post_scale=None), jnp.bfloat16)
        return Operand(data, post_scale=operand.post_scale)

    lhs, rhs = map(decoded, product.operands)
    return call(handler, prepare(dataclasses.replace(product, lhs=lhs, rhs=rhs)))[0]


SM100_BLOCK_SCALED = Kernel(
    "sm100_block_scaled",
    "tiles the scales, and multiplies on the block-scaled tensor cores with tcgen05.mma",
    unavailable=availability.sm100,
    run=functools.partial(run_block_scaled, "sm100_block_scaled"),
    refusal=_block_scaled_refusal,
    grouped=True,
    recycles_tiles=True,
)

SM100_FP8 = Kernel(
    "sm100_fp8",
    "multiplies FP8 with tcgen05.mma, and scales each 128 of K in float32",
    unavailable=availability.sm100,
    run=functools.partial(run_fp8, "sm100_fp8"),
    refusal=_fp8_refusal,
    grouped=True,
    recycles_tiles=True,
)

SM100_BF16 = Kernel(
    "sm100_bf16",
    "decodes the operands to bfloat16 in one pass, and multiplies them with tcgen05.mma",
    unavailable=availability.sm100,
    run=functools.partial(run_bfloat16, "sm100_bf16"),
    refusal=_bfloat16_refusal,
    grouped=True,
    recycles_tiles=True,
)

KERNELS: tuple[Kernel, ...] = (SM100_BLOCK_SCALED, SM100_FP8)  # Those for narrow operands.
