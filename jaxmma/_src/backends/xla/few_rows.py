"""A ragged product of a few rows and plain experts, in which each row reads its own expert.

A plain `[G, K, N]` array reaches a kernel as a transposed copy of every expert. XLA moves a slice
ahead of that transpose, and sums along whichever axis is then K. So only the chosen experts are
read, where they lie. A gather in place of the slices would be read across its rows.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxmma._src.core.operand import Operand
from jaxmma._src.core.product import Product

MOST_ROWS = 32  # The program has a slice for each.
_SLOWER_ON_CPU = 4  # There, a row takes about as long as transposing its expert.
_SUMS_AT_ONCE, _LONG_PIECE = 2**15, 2**10
SUMMARY = "multiplies each row by its own expert, which it reads in place"


def suits(product: Product, on_cpu: bool = False) -> bool:
    """With more rows than experts, it would read more than all of them."""
    groups = product.groups
    if groups is None or groups.k_grouped or not isinstance(groups.rows, int):
        return False
    plain = all(operand.is_plain and operand.post_scale is None for operand in product.operands)
    return plain and groups.rows <= min(
        groups.count // (_SLOWER_ON_CPU if on_cpu else 1), MOST_ROWS
    )


def sum_along_k(product: Product) -> jax.Array:
    """For a GPU: XLA makes one kernel of all the slices, multiplications and sums."""
    owner, experts = _experts(product)
    rows = product.lhs.data[0, :, None].astype(jnp.float32)
    terms = rows * jnp.concatenate(experts).astype(jnp.float32)
    count, n, k = terms.shape
    if product.rhs.mn_major and (pieces := _pieces(count * n, k)) > 1:
        # The barrier keeps XLA from joining the two sums again.
        terms = lax.optimization_barrier(terms.mT.reshape(count, pieces, -1, n).sum(2)).mT
    return _in_groups(product, owner, terms.sum(2)[None])


def _pieces(sums: int, k: int) -> int:
    """Of K. XLA gives one CTA all the terms of a strip of sums, and few strips leave SMs idle."""
    if not (isinstance(sums, int) and isinstance(k, int)):  # Under jax.export.
        return 1
    pieces = 1
    while pieces * sums < _SUMS_AT_ONCE and k % (2 * pieces) == 0 and k > pieces * _LONG_PIECE:
        pieces *= 2
    return pieces


def row_by_row(product: Product, dense: Callable[[Product], jax.Array]) -> jax.Array:
    """For a CPU: a dense product for each row."""
    owner, experts = _experts(product)
    rows = jnp.split(product.lhs.data, len(experts), axis=1)
    parts = [
        dense(Product(Operand(row), Operand(expert), product.tolerance, product.dtype))
        for row, expert in zip(rows, experts, strict=True)
    ]
    return _in_groups(product, owner, jnp.concatenate(parts, axis=1))


def _experts(product: Product) -> tuple[jax.Array, list[jax.Array]]:
    """Each row's group, and its expert as [1, N, K]. A row of no group reads the last."""
    assert product.groups is not None
    owner = product.groups.owners()[0]
    return owner, [
        lax.dynamic_index_in_dim(product.rhs.data, group, allow_negative_indices=False)
        for group in jnp.unstack(owner)
    ]


def _in_groups(product: Product, owner: jax.Array, sums: jax.Array) -> jax.Array:
    return jnp.where(owner[None, :, None] < len(product.rhs.data), sums, 0).astype(product.dtype)
