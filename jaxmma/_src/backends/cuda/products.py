"""Calls a product handler or its grouped twin. `product_call.h` reads the other end."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmma._src.backends import ffi
from jaxmma._src.core.formats import ceil_div
from jaxmma._src.core.groups import Groups
from jaxmma._src.core.product import Product


def most_m_tiles(product: Product, height: int) -> int:
    """How many M tiles of this height can cover the output's rows, through the batch."""
    groups, (batch, m, _) = product.groups, product.shape
    if groups is not None and not groups.k_grouped:
        return groups.capacity(height)
    return (batch if groups is None else min(batch, groups.rows)) * ceil_div(m, height)


def likely_m_tiles(product: Product, height: int) -> int:
    """The same for typical sizes, which spread by chance and by a quarter of their mean."""
    groups = product.groups
    if groups is None or groups.k_grouped:
        return most_m_tiles(product, height)
    busy = min(groups.count, groups.rows)
    if groups.rows >= 2 * busy * height:  # Half of each group's last M tile is then empty.
        return ceil_div(groups.rows + busy * (height // 2), height)
    mean = groups.rows / busy
    sizes = statistics.NormalDist(mean, math.sqrt(mean) + mean / 4)
    return round(busy * (1 + sum(1 - sizes.cdf(full * height) for full in range(1, 5))))


def likely_k(product: Product) -> int:
    return ceil_div(product.k, product.shape[0] if product.is_k_grouped else 1)


def table_type(groups: Groups, m_tiles: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((1 + groups.count + m_tiles, 4), jnp.int32)


def call(
    handler: str,
    product: Product,
    height: int,
    workspace: Sequence[jax.ShapeDtypeStruct] = (),
    copies: int = 1,
    **attributes: Any,
) -> Sequence[jax.Array]:
    """As `calls.call_product`. Groups are cut into M tiles of `height` rows."""
    groups = product.groups
    if groups is None:
        return ffi.call_product(handler, product, workspace, copies, **attributes)
    table = table_type(groups, most_m_tiles(product, height))
    attributes["groups"] = {
        "rows": np.int32(groups.rows),
        "height": np.int32(height),
        "k_grouped": groups.k_grouped,
    }
    out, _, *rest = ffi.call_product(
        f"{handler}_grouped", product, [table, *workspace], **attributes
    )
    return [out, *rest]
