"""The dequant GEMM, which takes any operands on every GPU from sm_80 on."""

from collections.abc import Callable

import jax

from jaxmma._src.backends.cuda import availability, products
from jaxmma._src.backends.cuda.operands import prepare
from jaxmma._src.backends.cuda.sm80_bf16 import SM80_BF16
from jaxmma._src.backends.kernel import Kernel, Variant
from jaxmma._src.backends.target import Target
from jaxmma._src.core.formats import ceil_div
from jaxmma._src.core.product import Product, Tolerance

DEQUANT_TILE = 128
_FEW_MULTIPLICATIONS = 2**30  # Smaller products take microseconds on any kernel.


def dequant_gemm(
    name: str, instruction: str, unavailable: Callable[[Target], str | None]
) -> Kernel:
    """The row for an instance of ffi/cuda/dequant/gemm.cuh."""

    def run(product: Product, variant: Variant) -> jax.Array:
        return products.call(name, prepare(product), DEQUANT_TILE)[0]

    summary = f"decodes tiles to bfloat16 in shared memory, and multiplies them with {instruction}"
    return Kernel(name, summary, unavailable, run, grouped=True)


SM80_DEQUANT_GEMM = dequant_gemm("sm80_dequant_gemm", "mma.sync", availability.portable)


def _multiplications(product: Product) -> int:
    """In whole tiles. Even a group of one row takes an M tile."""
    batch, m, n = product.shape
    m_tiles = ceil_div(m, DEQUANT_TILE)
    if product.groups is None:
        m_tiles *= batch
    elif not product.is_k_grouped:
        m_tiles = max(m_tiles, min(product.groups.count, m))
    return m_tiles * ceil_div(n, DEQUANT_TILE) * DEQUANT_TILE**2 * product.k


def slow_path(kernel: str, product: Product, target: Target) -> str | None:
    """What to fix, if a product's kernel is several times slower than bfloat16."""
    if kernel == SM80_DEQUANT_GEMM.name:
        slow = f"{kernel}, which is several times slower than bfloat16"
    elif kernel == SM80_BF16.name and target.capability in availability.SM100:
        slow = f"{kernel}, which has mma.sync in place of tcgen05.mma"
    else:
        return None
    if _multiplications(product) <= _FEW_MULTIPLICATIONS:
        return None
    if product.tolerance is Tolerance.HIGHEST:
        return f"on this GPU, precision='highest' runs on {slow}; use the default precision"
    return f"this product runs on {slow}; jaxmma.explain says what the faster kernels need"
