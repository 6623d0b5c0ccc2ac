"""The portable bfloat16 GEMM, for what XLA's product cannot take: groups, and promoted sums."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxmma._src.backends.cuda import availability, products
from jaxmma._src.backends.cuda.operands import chunked, is_block_fp8, prepare, require
from jaxmma._src.backends.kernel import Kernel, Variant
from jaxmma._src.backends.target import Target
from jaxmma._src.core.formats import ceil_div
from jaxmma._src.core.operand import Operand
from jaxmma._src.core.product import LONGEST_UNPROMOTED_K, Product, Tolerance

WORKSPACE_BYTES = 2**28  # The matrices of rhs take turns in this much, unless one needs more.
_HEIGHT = 128
_PROMOTING, _WIDE = 128, 256  # The widths of ffi/cuda/sm80/bf16_gemm.cu's two tiles.
_TILE_TIMES = {_PROMOTING: 1.0, _WIDE: 1.4}  # On Hopper. Only their ratio matters.


def _refusal(product: Product) -> str | None:
    def accepts(operand: Operand) -> bool:
        return product.fits_bfloat16(operand) or is_block_fp8(operand)

    return require(product, accepts, "values that bfloat16 can hold, or block FP8")


def _variants(product: Product) -> list[Variant]:
    """Only the narrow tile promotes its sums, and so can apply float32 block scales to them."""
    must_promote = (
        product.tolerance is Tolerance.HIGHEST
        or product.k > LONGEST_UNPROMOTED_K
        or not all(map(product.fits_bfloat16, product.operands))
    )
    return [(_PROMOTING,)] if must_promote else [(_PROMOTING,), (_WIDE,)]


def _choose(product: Product, target: Target) -> Variant:
    def time(variant: Variant) -> float:
        tiles = products.likely_m_tiles(product, _HEIGHT) * ceil_div(product.shape[2], variant[0])
        return ceil_div(tiles, target.sms) * _TILE_TIMES[variant[0]]

    return min(_variants(product), key=time)


def _run(product: Product, variant: Variant) -> jax.Array:
    product = prepare(product)
    lhs, rhs = ((*x.shape[:2], chunked(product.k)) for x in product.operands)
    most = max(WORKSPACE_BYTES // (2 * math.prod(rhs[1:])), 1)
    held = ceil_div(rhs[0], ceil_div(rhs[0], most))  # Nearly equal turns.
    workspace = [
        jax.ShapeDtypeStruct((0,) if operand.is_plain else shape, jnp.bfloat16)
        for operand, shape in zip(product.operands, (lhs, (held, *rhs[1:])), strict=True)
    ]
    promote = variant == (_PROMOTING,)
    return products.call(
        "sm80_bf16", product, _HEIGHT, workspace, promote=promote, held=np.int32(held)
    )[0]


SM80_BF16 = Kernel(
    "sm80_bf16",
    "decodes the operands to bfloat16 in one pass, and multiplies them with mma.sync",
    unavailable=availability.portable,
    run=_run,
    refusal=_refusal,
    variants=_variants,
    choose=_choose,
    grouped=True,
)
