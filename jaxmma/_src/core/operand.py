"""The one description of a product's operand that primitives and backends work on."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxmma._src.core import codecs
from jaxmma._src.core.array import QuantizedArray, stored_leaves, stored_shape
from jaxmma._src.core.formats import (
    FORMATS,
    Element,
    ScaleType,
    block_lengths,
    ceil_div,
    padding_for,
    with_encoding,
)
from jaxmma._src.mesh.layout import merge

_STATIC = {"static": True}


class Sharing(enum.IntEnum):
    """Which MXFP8 blocks take one scale, where that loses next to nothing.

    Only Hopper's quantizers share scales. The result is MXFP8 like any other, so this says which
    kernel is fastest, and never which is right. `Sharing` in views.h has the same numbers.
    """

    NONE = 0
    RUNS = 1  # The blocks of a row's 128 of K.
    TILES = 2  # Those of 128 such rows or, failing that, of each.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Operand:
    """The values `data * scales * post_scale`.

    A *canonical* operand is [batch, rows, K]. Its blocks stay within one matrix, and its
    `post_scale` is [batch, 1 or rows, 1], so that it can multiply the finished accumulators.

    Attributes:
      data: Floats or, with `element` set, uint8 codes packed along the last axis.
      scales: Stored block scales of `scale_type`, one for each `block` of values.
      post_scale: A float32 factor that broadcasts against the values.
      padding: The number of zeros at the end of the last axis.
      sharing: What its quantizer was asked for.
      mn_major: For plain experts, whether `data` is the transpose of what lies in memory. A kernel
        that reads either order then asks for that. A wrong guess costs a copy, and changes no sum.
    """

    data: jax.Array
    scales: jax.Array | None = None
    post_scale: jax.Array | None = None
    element: Element | None = dataclasses.field(default=None, metadata=_STATIC)
    scale_type: ScaleType | None = dataclasses.field(default=None, metadata=_STATIC)
    block: tuple[int, ...] = dataclasses.field(default=(), metadata=_STATIC)
    padding: int = dataclasses.field(default=0, metadata=_STATIC)
    sharing: Sharing = dataclasses.field(default=Sharing.NONE, metadata=_STATIC)
    mn_major: bool | None = dataclasses.field(default=None, metadata=_STATIC)

    @staticmethod
    def stored(q: QuantizedArray) -> Operand:
        """Views a quantized array in its stored axis order."""
        data, scales, tensor_scale = stored_leaves(q)
        format, shape = q.format, stored_shape(q)
        padding = padding_for(format, shape[-1])
        if format.block[1] is None:
            return Operand(data, post_scale=scales, element=format.element)
        block = tuple(size or 1 for size in (*[1] * len(shape), *format.block))[-len(shape) :]
        post_scale = None
        if tensor_scale is not None:
            post_scale = tensor_scale.reshape(*shape[:-2], *[1] * len(shape[-2:]))
        return Operand(data, scales, post_scale, format.element, format.scale, block, padding)

    @property
    def shape(self) -> tuple[int, ...]:
        if self.element is None and not self.padding:
            return self.data.shape
        *leading, length = self.data.shape
        if self.element is not None:
            length = length * 8 // self.element.bits
        return (*leading, length - self.padding)

    @property
    def is_plain(self) -> bool:
        return self.element is None and self.scales is None

    @property
    def exact_in_bfloat16(self) -> bool:
        """Whether bfloat16 holds every `data * scales`."""
        if self.element is not None:
            return self.scale_type is not ScaleType.FLOAT32
        return self.data.dtype == jnp.bfloat16 and self.scale_type in (None, ScaleType.E8M0)

    @property
    def has_known_blocks(self) -> bool:
        """Whether a canonical operand holds narrow codes, in blocks as some format has them."""
        if self.element is None or self.scale_type is None:
            return self.element is not None
        return any(
            (format.scale, format.block) == (self.scale_type, self.block[1:])
            for format in FORMATS.values()
        )

    def has_blocks(self, scale_type: ScaleType, length: int) -> bool:
        """Whether it has known blocks of this length and type of scale, of any height."""
        matches = self.scale_type is scale_type and self.block[2] == length
        return matches and self.has_known_blocks

    @property
    def has_no_blocks(self) -> bool:
        """Whether it holds narrow codes, with no scales but `post_scale`."""
        return self.element is not None and self.scales is None

    @property
    def has_known_format(self) -> bool:
        """Whether a canonical operand is encoded just as some format is."""
        if self.scales is None:
            return with_encoding(self.element, ScaleType.FLOAT32, (1, None)) is not None
        return with_encoding(self.element, self.scale_type, self.block[1:]) is not None

    def padded(self, multiple: int) -> Operand:
        """Pads each row of narrow codes to a multiple of this many."""
        assert self.element is not None
        extra = -(self.shape[-1] + self.padding) % multiple
        data = codecs.pad_last(self.data, extra * self.element.bits // 8)
        return dataclasses.replace(self, data=data, padding=self.padding + extra)

    def describe(self) -> str:
        """A few words on a canonical operand's encoding."""
        values = str(self.data.dtype) if self.element is None else repr(self.element)
        if self.scales is not None:
            return f"{values} with {self.block[1]}x{self.block[2]} {self.scale_type!r} scales"
        return values if self.post_scale is None else f"{values} with row or tensor scales"

    def elements(self) -> jax.Array:
        """The unscaled values in float32."""
        if self.element is None:
            return self.data[..., : self.shape[-1]].astype(jnp.float32)
        return codecs.decode(codecs.unpack(self.data, self.element, self.padding), self.element)

    def broadcast_scales(self, per_block: jax.Array) -> jax.Array:
        """Repeats an array shaped like `scales` to the shape of the values."""
        for axis, (block, size) in enumerate(zip(self.block, self.shape, strict=True)):
            per_block = _repeat(per_block, axis, block, size)
        return per_block

    def block_values(self) -> jax.Array:
        """`data * scales` in float32."""
        values = self.elements()
        if self.scales is not None and self.scale_type is not None:
            for factor in codecs.scale_factors(self.scales, self.scale_type):
                values *= self.broadcast_scales(factor)
        return values

    def with_leading_axis(self) -> Operand:
        """Accounts for an axis that `vmap` has put in front of every leaf."""
        return dataclasses.replace(self, block=(1, *self.block) if self.block else ())

    def canonical(
        self,
        batch: Sequence[int],
        free: Sequence[int],
        contracted: Sequence[int],
        shards: Sequence[int] = (),
    ) -> Operand:
        """Flattens three groups of axes to [batch, rows, K], as `merge` does."""
        groups = (tuple(batch), tuple(free), tuple(contracted))
        shape = self.shape
        merges = math.prod(shape[axis] for axis in contracted[:-1]) != 1
        operand = self
        if groups[2][-1:] != (len(shape) - 1,) or (merges and self.padding):
            operand = operand._one_code_a_byte()
        if self.post_scale is not None and any(
            self.post_scale.shape[axis] != 1 for axis in contracted
        ):
            operand = operand._post_scale_in_scales()

        post_scale = operand.post_scale
        if post_scale is not None:
            varies = any(post_scale.shape[axis] != 1 for axis in free)
            full = (*batch, *free) if varies else batch
            sizes = [size if axis in full else 1 for axis, size in enumerate(shape)]
            post_scale = merge(jnp.broadcast_to(post_scale, sizes), groups, shards)
        scales, block = operand._canonical_scales(groups, shards)
        data = merge(operand.data, groups, shards)
        operand = dataclasses.replace(
            operand, data=data, scales=scales, post_scale=post_scale, block=block
        )
        return operand._with_kernel_blocks()

    def _one_code_a_byte(self) -> Operand:
        """Drops the packing and padding, after which any axis can move."""
        if self.element is None:
            return self
        if self.element.bits == 8:
            data = codecs.unpack(self.data, self.element, self.padding)
            return dataclasses.replace(self, data=data, padding=0)
        data = codecs.encode(self.elements(), Element.E4M3)  # Exact for 4 and 6 bits.
        return dataclasses.replace(self, data=data, element=Element.E4M3, padding=0)

    def _post_scale_in_scales(self) -> Operand:
        assert self.post_scale is not None
        scales, block = self.post_scale, self.block
        if self.scales is None or self.scale_type is None:
            sizes = zip(self.shape, scales.shape, strict=True)
            block = tuple(max(size, 1) if count == 1 else 1 for size, count in sizes)
        else:
            stored, varying = self.scales, [count != 1 for count in scales.shape]
            for axis in (axis for axis, varies in enumerate(varying) if varies):
                stored = _repeat(stored, axis, block[axis], self.shape[axis])
            block = tuple(
                1 if varies else size for size, varies in zip(block, varying, strict=True)
            )
            for factor in codecs.scale_factors(stored, self.scale_type):
                scales = factor * scales
        return dataclasses.replace(
            self, scales=scales, post_scale=None, scale_type=ScaleType.FLOAT32, block=block
        )

    def _canonical_scales(
        self, groups: tuple[tuple[int, ...], ...], shards: Sequence[int]
    ) -> tuple[jax.Array | None, tuple[int, ...]]:
        """In a group only the last axis can keep its blocks, if they do not straddle a seam."""
        if self.scales is None:
            return None, ()
        scales, shape, block = self.scales, self.shape, [1, 1, 1]
        for position, group in enumerate(groups):
            alone = math.prod(shape[axis] for axis in group[:-1]) == 1
            for axis in group:
                whole_blocks = shape[axis] % self.block[axis] == 0
                if position > 0 and axis == group[-1] and (alone or whole_blocks):
                    block[position] = self.block[axis]
                else:
                    scales = _repeat(scales, axis, self.block[axis], shape[axis])
        return merge(scales, groups, shards), tuple(block)

    def _with_kernel_blocks(self) -> Operand:
        """Restates a canonical operand's long blocks in the terms that kernels know."""
        if self.scales is None or self.scale_type is None:
            return self
        _, rows, k = self.shape
        lengths = block_lengths(self.scale_type)
        if self.block[2] in lengths:
            return self
        if self.scale_type is ScaleType.FLOAT32 and self.scales.shape[2] == 1:
            post_scale = _repeat(self.scales, 1, self.block[1], rows)
            post_scale = post_scale if self.post_scale is None else post_scale * self.post_scale
            return dataclasses.replace(
                self, scales=None, post_scale=post_scale, scale_type=None, block=()
            )
        for length in lengths:
            if self.block[2] % length == 0:
                scales = _repeat(self.scales, 2, self.block[2] // length, ceil_div(k, length))
                return dataclasses.replace(self, scales=scales, block=(*self.block[:2], length))
        return self


def _repeat(x: jax.Array, axis: int, times: int, size: int) -> jax.Array:
    """Repeats each entry along an axis, and keeps the first `size`."""
    if times != 1:
        before, count, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        x = jnp.broadcast_to(jnp.expand_dims(x, axis + 1), (*before, count, times, *after))
        x = x.reshape(*before, count * times, *after)
    return x if x.shape[axis] == size else jax.lax.slice_in_dim(x, 0, size, axis=axis)
