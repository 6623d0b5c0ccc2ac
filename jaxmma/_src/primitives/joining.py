"""Turns a product that is shaped for a mesh into the one that a kernel takes.

XLA cannot keep two split axes split through a reshape into one. So on Auto mesh axes the sequences
of a layer's input stay apart, as the batch, until each device joins its own. Likewise a
device may hold several segments of a ragged product, or only some of its experts.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxmma._src.core.groups import ALIGNMENT, Groups, select_rows
from jaxmma._src.core.operand import Operand
from jaxmma._src.core.product import Product, Side
from jaxmma._src.core.routing import Routing, group_sizes
from jaxmma._src.primitives import gather

Restore = Callable[[jax.Array], jax.Array]  # Gives a result the shape and order that it had.


def join(product: Product) -> tuple[Product, Restore]:
    groups = product.groups
    if groups is None:
        return join_batch(product)
    if groups.segments == 1 or (groups.is_sorted and not groups.is_padded):
        groups = dataclasses.replace(groups, segments=1)
        return dataclasses.replace(product, groups=groups), lambda out: out
    return join_groups(product, 0, groups.count)


def join_groups(product: Product, first: jax.Array | int, count: int) -> tuple[Product, Restore]:
    """Sorts the rows of `count` groups to the front, in one segment. The others add nothing."""
    product = with_padded_groups(product)
    groups = product.groups
    assert groups is not None and product.epilogue.residual is None
    if groups.k_grouped:
        m_tiles = groups.m_tiles(ALIGNMENT)
        owner = jnp.where(m_tiles.first < m_tiles.end, m_tiles.group, groups.count)
    else:
        owner = groups.owners()[0]
    keys = lax.bitcast_convert_type(owner - first, jnp.uint32)  # Earlier groups become large.
    routing, sizes = Routing.sorting(keys[:, None], count - 1), group_sizes(keys, count)
    if groups.k_grouped:
        joined = Groups(ALIGNMENT * sizes, groups.padded_rows, k_grouped=True)
        tiles = functools.partial(_tiles_in_order, routing.choices, joined.capacity(ALIGNMENT))
        product = product.map_side(Side.LHS, tiles).map_side(Side.RHS, tiles)
        return dataclasses.replace(product, groups=joined), lambda out: out

    def in_order(operand: Operand) -> Operand:
        return select_rows(operand, lambda x: gather.copy_tokens(routing, x[0])[None])

    if (pending := product.pending) is not None:
        pending = dataclasses.replace(pending, values=in_order(Operand(pending.values)).data)
    product = dataclasses.replace(
        product.map_side(Side.LHS, in_order), groups=Groups(sizes, groups.rows), pending=pending
    )
    return product, lambda out: gather.sum_copies(routing, out[0])[None]


def with_padded_groups(product: Product) -> Product:
    """Pads groups that divide K, if they are not yet padded."""
    groups = product.groups
    if groups is None or not groups.unpadded:
        return product
    lhs, rhs = (gather.padded_columns(Operand(x.data.mT), groups) for x in product.operands)
    return dataclasses.replace(product, lhs=lhs, rhs=rhs, groups=groups.along(k_grouped=True))


def _tiles_in_order(order: jax.Array, count: int, operand: Operand) -> Operand:
    """Reorders the M tiles along the K of a padded operand, and adds spare ones up to `count`."""

    def take(x: jax.Array) -> jax.Array:
        tiles = x.reshape(*x.shape[:2], order.size, x.shape[2] // order.size)
        tiles = tiles.at[:, :, jnp.pad(order, (0, count - order.size))].get(
            mode="promise_in_bounds"
        )
        return lax.collapse(tiles, 2, 4)

    data, scales = jax.tree.map(take, (operand.data, operand.scales))
    return dataclasses.replace(operand, data=data, scales=scales)


def join_batch(product: Product) -> tuple[Product, Restore]:
    """Moves the batch into K if it is summed, or into the rows beside a shared operand."""
    if product.sums_batch:
        product = product.map_side(Side.LHS, _into_k).map_side(Side.RHS, _into_k)
        return dataclasses.replace(product, sums_batch=False), lambda out: out
    if product.shared_side is None:
        return product, lambda out: out
    side, pending = product.shared_side.other, product.pending
    batch, rows, _ = product.operands[side].shape
    if pending is not None and pending.side is side:
        pending = dataclasses.replace(pending, values=into_rows(Operand(pending.values)).data)

    def restore(out: jax.Array) -> jax.Array:
        if side is Side.LHS:
            return out.reshape(batch, rows, out.shape[2])
        return jnp.moveaxis(out.reshape(out.shape[1], batch, rows), 1, 0)

    return dataclasses.replace(product.map_side(side, into_rows), pending=pending), restore


def into_rows(operand: Operand) -> Operand:
    return operand.canonical([], [0, 1], [2])


def _into_k(operand: Operand) -> Operand:
    """Matrices that are summed were quantized as one, so their post-scales are equal."""
    joined = dataclasses.replace(operand, post_scale=None).canonical([], [1], [0, 2])
    if operand.post_scale is None:
        return joined
    return dataclasses.replace(joined, post_scale=operand.post_scale[:1])
