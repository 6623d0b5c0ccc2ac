"""A grouped product as a loop of dense ones, a strip at a time. It runs on any platform."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxmma._src.backends.problem import Product
from jaxmma._src.formats import ceil_div
from jaxmma._src.groups import ALIGNMENT, Groups, select_rows
from jaxmma._src.operand import Operand

_LOWEST_STRIP, _HIGHEST_STRIP = 4, 256

Multiply = Callable[[Product], jax.Array]


def multiply(product: Product, dense: Multiply) -> jax.Array:
    groups = product.groups
    assert groups is not None
    return (_contract_groups if groups.contracted else _multiply_rows)(product, groups, dense)


def _strip_height(groups: Groups) -> int:
    """The mean size, rounded up to a power of two."""
    mean = ceil_div(groups.rows, groups.count)  # Symbolic, at times, under jax.export.
    height = 1 << (mean - 1).bit_length() if isinstance(mean, int) else ALIGNMENT
    lower: int = jax.core.min_dim(min(max(height, _LOWEST_STRIP), _HIGHEST_STRIP), groups.rows)
    return lower


def _multiply_rows(product: Product, groups: Groups, dense: Multiply) -> jax.Array:
    height = _strip_height(groups)
    strips = groups.strips(height)

    def add_strip(index: jax.Array, out: jax.Array) -> jax.Array:
        first, end = strips.first[index], strips.end[index]
        top = jnp.minimum(first, groups.rows - height)
        lhs = select_rows(product.lhs, lambda x: lax.dynamic_slice_in_dim(x, top, height, 1))
        rhs = jax.tree.map(lambda x: x[strips.group[index], None], product.rhs)
        values = dense(Product(lhs, rhs, product.tolerance, product.dtype))
        row = top + jnp.arange(height, dtype=jnp.int32)[None, :, None]
        earlier = lax.dynamic_slice_in_dim(out, top, height, 1)
        values = jnp.where((row >= first) & (row < end), values, earlier)
        return lax.dynamic_update_slice_in_dim(out, values, top, 1)

    zeros = jnp.zeros_like(groups.sizes, product.dtype, product.shape)
    out: jax.Array = lax.fori_loop(0, strips.used, add_strip, zeros)
    return out


def _contract_groups(product: Product, groups: Groups, dense: Multiply) -> jax.Array:
    strips = groups.strips(ALIGNMENT)

    def add_strip(index: jax.Array, out: jax.Array) -> jax.Array:
        group = strips.group[index]

        def part(x: jax.Array) -> jax.Array:
            length = x.shape[2] // strips.group.shape[0]
            return lax.dynamic_slice_in_dim(x, index * length, length, 2)

        def strip(operand: Operand) -> Operand:
            data, scales = jax.tree.map(part, (operand.data, operand.scales))
            outer = None if operand.outer is None else operand.outer[group, None]
            return dataclasses.replace(operand, data=data, scales=scales, outer=outer)

        term = dense(Product(strip(product.lhs), strip(product.rhs), product.tolerance, out.dtype))
        return lax.dynamic_update_slice_in_dim(out, out[group, None] + term, group, 0)

    zeros = jnp.zeros_like(groups.sizes, jnp.float32, product.shape)
    out: jax.Array = lax.fori_loop(0, strips.used, add_strip, zeros)
    return out.astype(product.dtype)
