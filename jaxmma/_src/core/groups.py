"""The groups of a ragged product, and the M tiles of rows that cover them.

Groups take consecutive rows. A negative size counts as zero, and a group ends at the last row at
the latest. `ffi/cuda/common/tile_table.cu` works out the same on the GPU.

On a mesh the rows are cut into equal *segments*, so that a device can hold whole ones. Each segment
has its own part of every group, and is padded by itself. Kernels see one segment.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import lax

from jaxmma._src.core.checks import MAX_DIMENSION
from jaxmma._src.core.operand import Operand

# In the *padded* layout each group starts at a multiple of this, the largest block and transform,
# and zeros fill the gaps. The weight gradient contracts the rows in that layout.
ALIGNMENT = 128


class MTiles(NamedTuple):
    """For each M tile: its group, its first row, and its group's end. Spare ones have no rows."""

    group: jax.Array
    first: jax.Array
    end: jax.Array
    used: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Groups:
    """Int32 sizes that divide `rows` rows, which lie along K if they are `k_grouped`.

    The sizes are [G], or [segments, G] if each segment's rows are sorted by themselves. Along K the
    groups are padded, unless they are `unpadded`: both operands are then transposes of plain rows.
    """

    sizes: jax.Array
    rows: int = dataclasses.field(metadata={"static": True})
    k_grouped: bool = dataclasses.field(default=False, metadata={"static": True})
    segments: int = dataclasses.field(default=1, metadata={"static": True})
    unpadded: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def count(self) -> int:
        return self.sizes.shape[-1]

    @property
    def is_sorted(self) -> bool:
        """Whether the rows are in one order, through all segments."""
        return len(self.sizes.shape) == 1

    @property
    def is_padded(self) -> bool:
        return self.k_grouped and not self.unpadded

    @property
    def padded_rows(self) -> int:
        return ALIGNMENT * self.capacity(ALIGNMENT)

    def window(self, first: jax.Array | int, rows: int, segments: int = 1) -> "Groups":
        """The groups of some of the sorted rows."""
        starts, sizes = self.bounds()
        start, end = (jnp.clip(row - first, 0, rows) for row in (starts, starts + sizes))
        return dataclasses.replace(self, sizes=end - start, rows=rows, segments=segments)

    def by_segment(self) -> jax.Array:
        """The sizes as [segments, G]."""
        if not self.is_sorted:
            return self.sizes
        rows = self.rows // self.segments
        firsts = jnp.arange(self.segments, dtype=jnp.int32) * rows
        return jax.vmap(lambda first: self.window(first, rows).sizes)(firsts)

    def each_segment(self, function: Callable[..., Any], *arrays: jax.Array) -> Any:
        """Maps `function(groups, *arrays)` over the segments, which divide each first axis."""
        count = self.segments
        stack = Groups(self.by_segment(), self.rows // count, self.k_grouped)
        parts = (x.reshape(count, x.shape[0] // count, *x.shape[1:]) for x in arrays)
        return jax.tree.map(lambda x: lax.collapse(x, 0, 2), jax.vmap(function)(stack, *parts))

    def along(self, k_grouped: bool, unpadded: bool = False) -> "Groups":
        return dataclasses.replace(self, k_grouped=k_grouped, unpadded=k_grouped and unpadded)

    def capacity(self, height: int) -> int:
        """The most M tiles of this height that any sizes need."""
        rows = self.rows // self.segments  # Under jax.export, it may be symbolic.
        busy = jax.core.min_dim(self.count, rows)
        m_tiles: int = jax.core.max_dim((rows + (height - 1) * busy) // height, 1)
        return self.segments * m_tiles

    def oriented_shape(self, columns: int, axis: int) -> tuple[int, int, int]:
        """The operand that [1, rows, columns] becomes, with `axis` as its K."""
        return (1, self.rows, columns) if axis == -1 else (1, columns, self.padded_rows)

    def post_scale(self, scales: jax.Array, axis: int) -> jax.Array:
        """That operand's post-scale, from each group's."""
        return scales if axis == -2 else scales.at[self.owners()[0], 0].get(mode="clip")[None]

    def bounds(self) -> tuple[jax.Array, jax.Array]:
        """Each group's first row, and its size as it counts. The rows must be sorted."""
        sizes = jnp.clip(self.sizes, 0, jnp.asarray(self.rows, jnp.int32))
        if isinstance(self.rows, int) and self.count * self.rows <= MAX_DIMENSION:
            ends = jnp.minimum(jnp.cumsum(sizes, dtype=jnp.int32), self.rows)
        else:  # That sum could overflow.
            ends = lax.associative_scan(lambda a, b: a + jnp.minimum(b, self.rows - a), sizes)
        firsts = jnp.pad(ends[:-1], (1, 0))
        return firsts, ends - firsts

    def m_tiles(self, height: int) -> MTiles:
        if self.segments > 1:
            firsts = jnp.arange(self.segments, dtype=jnp.int32) * (self.rows // self.segments)

            def in_place(own: Groups, start: jax.Array) -> tuple[jax.Array, ...]:
                group, first, end, _ = own.m_tiles(height)
                return group, start + first, start + end

            group, first, end = self.each_segment(in_place, firsts)
            return MTiles(group, first, end, jnp.asarray(group.shape[0], jnp.int32))
        firsts, sizes = self.bounds()
        counts = -(-sizes // height)
        ends = jnp.cumsum(counts, dtype=jnp.int32)
        index = jnp.arange(self.capacity(height), dtype=jnp.int32)
        group = jnp.minimum(_search(ends, index), self.count - 1)
        first = firsts[group] + (index - (ends - counts)[group]) * height
        return MTiles(group, first, (firsts + sizes)[group], ends[-1])

    def owners(self) -> tuple[jax.Array, jax.Array]:
        """For each row: its group, or `count` if it has none; and its place in that group."""
        if not self.is_sorted:
            group, place = self.each_segment(Groups.owners)
            return group, place
        firsts, sizes = self.bounds()
        row = jnp.arange(self.rows, dtype=jnp.int32)
        group = _search(firsts + sizes, row)
        return group, row - jnp.append(firsts, sizes.sum(dtype=jnp.int32))[group]

    def pad_groups(self, x: jax.Array) -> jax.Array:
        """[rows, ...] -> [padded_rows, ...]"""
        if self.segments > 1:
            return cast(jax.Array, self.each_segment(Groups.pad_groups, x))
        m_tiles = self.m_tiles(ALIGNMENT)
        row = m_tiles.first[:, None] + jnp.arange(ALIGNMENT, dtype=jnp.int32)[None]
        return _take(x, jnp.where(row < m_tiles.end[:, None], row, self.rows).ravel())

    def unpad_groups(self, x: jax.Array) -> jax.Array:
        """The inverse of `pad_groups`. Rows of no group are zero."""
        if self.segments > 1:
            return cast(jax.Array, self.each_segment(Groups.unpad_groups, x))
        lengths = -(-self.bounds()[1] // ALIGNMENT) * ALIGNMENT
        firsts = jnp.append(jnp.cumsum(lengths, dtype=jnp.int32) - lengths, self.padded_rows)
        group, place = self.owners()
        return _take(x, firsts[group] + place)


def select_rows(operand: Operand, select: Callable[[jax.Array], jax.Array]) -> Operand:
    """Applies a choice along axis 1 to a canonical operand, whose blocks become one row high."""
    scales, post_scale, block = operand.scales, operand.post_scale, operand.block
    if scales is not None:
        scales = select(jnp.repeat(scales, block[1], axis=1)[:, : operand.shape[1]])
        block = (1, 1, block[2])
    if post_scale is not None and post_scale.shape[1] != 1:
        post_scale = select(post_scale)
    data = select(operand.data)
    return dataclasses.replace(
        operand, data=data, scales=scales, post_scale=post_scale, block=block
    )


def padded_values(operand: Operand, groups: Groups) -> jax.Array:
    """The float32 [1, padded rows, columns] that an operand in that layout stands for."""
    values = operand.block_values()[0].T
    if operand.post_scale is not None:
        scales = operand.post_scale[groups.m_tiles(ALIGNMENT).group, :, 0]
        values *= jnp.repeat(scales, ALIGNMENT, 0)
    return values[None]


def _search(ends: jax.Array, index: jax.Array) -> jax.Array:
    """The first of the ends past each index, without a loop."""
    return jnp.sum(ends[None] <= index[:, None], axis=1, dtype=jnp.int32)


def _take(x: jax.Array, rows: jax.Array) -> jax.Array:
    return x.at[rows].get(mode="fill", fill_value=0)
