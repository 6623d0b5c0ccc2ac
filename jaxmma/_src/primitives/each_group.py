"""Quantizes each group of a training tensor's rows as a matrix of its own."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxmma._src.backends import planner
from jaxmma._src.core import codecs, formats
from jaxmma._src.core.formats import Format, has_independent_rows
from jaxmma._src.core.group_sums import over_m_tiles
from jaxmma._src.core.groups import ALIGNMENT, Groups, select_rows
from jaxmma._src.core.operand import Operand
from jaxmma._src.core.product import QuantizeSpec
from jaxmma._src.primitives import gather
from jaxmma._src.primitives.quantize import bind_quantize, leaf_types
from jaxmma._src.primitives.rules import Aval, result_type

_LARGE = 2**24  # Elements, whose passes take far longer than their launches.


def result_types(shape: tuple[int, ...], groups: Groups, spec: QuantizeSpec) -> list[Aval]:
    """The leaves of the operand that [1, rows, columns] becomes, in a format with blocks."""
    stored = groups.oriented_shape(shape[2], spec.axis)
    types = leaf_types(stored, QuantizeSpec(spec.format))[:2]
    if formats.has_tensor_scale(spec.format):
        post_scale = (1, groups.rows, 1) if spec.axis == -1 else (groups.count, 1, 1)
        types.append(result_type(post_scale, jnp.float32))
    return types


def as_operand(leaves: Sequence[jax.Array], spec: QuantizeSpec, shape: tuple[int, ...]) -> Operand:
    """The operand that has those leaves."""
    format = spec.format
    return Operand(
        leaves[0],
        leaves[1],
        leaves[2] if formats.has_tensor_scale(format) else None,
        element=format.element,
        scale_type=format.scale,
        block=(1, *(size or 0 for size in format.block)),
        padding=formats.padding_for(format, shape[2]) if spec.axis == -1 else 0,
        sharing=spec.sharing,
    )


def quantize_along(
    x: jax.Array,
    groups: Groups,
    spec: QuantizeSpec,
    seed: jax.Array | None,
    implementation: str | None,
) -> Operand:
    """With the ordinary quantizer, which takes each M tile of padded rows as a matrix.

    Where no scale can span two M tiles, it takes them all as one, and writes the result in order.
    """
    axis, format = spec.axis, spec.format
    shares_scales = format.block[1] is None or formats.has_tensor_scale(format)
    whole = has_independent_rows(format) if axis == -1 else not shares_scales and seed is None
    if format.block[1] is None and not whole and isinstance(x.size, int) and x.size >= _LARGE:
        planner.warn_slow_path(
            f"each expert's rows get {format} scales of their own, which takes several passes over "
            "them; use a recipe with blocks, such as 'fp8_fast'"
        )
    values = x if whole and axis == -1 else gather.pad_groups(groups, x[0])[None]
    if not whole:
        values = values.reshape(-1, ALIGNMENT, x.shape[2])
    if spec.hadamard is not None:
        values = spec.hadamard.apply(values.astype(jnp.float32), axis)
    if whole:
        q = bind_quantize(values, None, seed, spec.rounding_only, implementation)
        return Operand.stored(q).canonical([0], [1], [2])

    owner = groups.m_tiles(ALIGNMENT).group
    if shares_scales:
        values = _with_group_maxima(values, owner, groups.count, format)
    if seed is not None:
        seed = seed + jnp.arange(owner.shape[0], dtype=jnp.uint32)[:, None] * jnp.uint32(0x9E3779B9)
    m_tiles = Operand.stored(bind_quantize(values, None, seed, spec.rounding_only, implementation))

    post_scale = m_tiles.post_scale
    if post_scale is not None:
        post_scale = groups.post_scale(_for_each_group(post_scale, owner, groups.count), axis)
    m_tiles = dataclasses.replace(m_tiles, post_scale=None)
    joined = _rows_in_order(m_tiles, groups) if axis == -1 else _along_k(m_tiles)
    return dataclasses.replace(joined, post_scale=post_scale)


def _with_group_maxima(
    m_tiles: jax.Array, owner: jax.Array, count: int, format: Format
) -> jax.Array:
    """Adds a row of its group's largest magnitudes to each M tile, to give it that scale."""
    bits = codecs.magnitude_bits(m_tiles.astype(jnp.float32))
    if formats.has_tensor_scale(format):  # It is taken over the finite values.
        bits = jnp.where(bits < codecs.INFINITY_BITS, bits, 0)
    largest = over_m_tiles(jnp.max, bits.max(1), owner, count)
    row = codecs.from_bits(largest[owner, None]).astype(m_tiles.dtype)
    return jnp.concatenate([m_tiles, row], axis=1)


def _for_each_group(post_scale: jax.Array, owner: jax.Array, count: int) -> jax.Array:
    """That of each group's first M tile, or 1 if it has none."""
    own = owner[None] == jnp.arange(count, dtype=jnp.int32)[:, None]
    return jnp.where(own.any(1)[:, None, None], post_scale[own.argmax(1)], 1)


def _rows_in_order(m_tiles: Operand, groups: Groups) -> Operand:
    return select_rows(
        m_tiles, lambda x: groups.unpad_groups(x[:, :ALIGNMENT].reshape(-1, x.shape[2]))[None]
    )


def _along_k(m_tiles: Operand) -> Operand:
    def join(x: jax.Array, length: int) -> jax.Array:
        return x[..., :length].swapaxes(0, 1).reshape(1, x.shape[1], -1)

    assert m_tiles.element is not None
    data = join(m_tiles.data, ALIGNMENT * m_tiles.element.bits // 8)
    scales = None if m_tiles.scales is None else join(m_tiles.scales, ALIGNMENT // m_tiles.block[2])
    return dataclasses.replace(m_tiles, data=data, scales=scales, padding=0)
