"""`QuantizedArray`. Its stored layout is permanent: see docs/formats.md before changing it."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmma._src.core import checks, codecs, formats
from jaxmma._src.core.formats import Format
from jaxmma._src.mesh import explicit, shard_guard
from jaxmma._src.mesh.layout import names_in

_LEAF_NAMES = ("data", "scales", "tensor_scale")
_T = TypeVar("_T")


def swap_if(x: jax.Array, axis: int) -> jax.Array:
    """Converts between logical and stored axis order."""
    return x if axis == -1 else jnp.swapaxes(x, -1, -2)


def swap_shape_if(shape: tuple[_T, ...], axis: int) -> tuple[_T, ...]:
    return tuple(shape) if axis == -1 else (*shape[:-2], shape[-1], shape[-2])


def block_types(format: Format, stored: tuple[int, ...]) -> list[jax.ShapeDtypeStruct]:
    """The types of the data and the block scales of an array whose blocked axis is last."""
    return [
        jax.ShapeDtypeStruct(formats.data_shape(format, stored), jnp.uint8),
        jax.ShapeDtypeStruct(formats.scales_shape(format, stored), format.scale.storage),
    ]


@jax.tree_util.register_pytree_with_keys_class
class QuantizedArray(checks.Packed):
    """Packed narrow floats with their block scales, as `quantize` and `from_codes` make them.

    It is an immutable pytree of plain arrays. Its leading axes can be mapped and scanned.

    >>> import jax.numpy as jnp, jaxmma
    >>> q = jaxmma.quantize(jnp.ones((64, 8)), "mxfp4", axis=0)
    >>> q
    QuantizedArray(mxfp4[64, 8], axis=-2)
    >>> q.scales.shape, q.nbytes
    ((2, 8), 272)
    """

    __slots__ = ("_axis", "_data", "_format", "_origin", "_padding", "_scales", "_tensor_scale")

    _data: jax.Array  # [..., rows, bytes]
    _scales: jax.Array  # [..., row blocks, blocks]
    _tensor_scale: jax.Array | None  # [...]
    _format: Format
    _axis: int
    _padding: int
    _origin: shard_guard.Extent | None  # Set while shard_map has cut the leaves inside blocks.

    __array_ufunc__ = None  # A NumPy array then leaves `x @ q` to this class.

    if TYPE_CHECKING:  # These need the layers above, so ops/operators.py attaches them.

        def __getitem__(self, index: object) -> QuantizedArray: ...
        def __matmul__(self, other: object) -> jax.Array: ...
        def __rmatmul__(self, other: object) -> jax.Array: ...

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("make a QuantizedArray with jaxmma.quantize or QuantizedArray.from_codes")

    @staticmethod
    def from_codes(
        codes: Any, scales: Any, format: str | Format, axis: int = -1, tensor_scale: Any = None
    ) -> QuantizedArray:
        """Builds an array from its `codes`, `scales` and `tensor_scale`, without rounding.

        Args:
          codes: One element an entry: uint8 bit patterns, or the format's narrow float dtype.
          scales: One scale a block, in the axis order of `codes`. It has the format's scale
            dtype or, for one-byte scales, uint8.
          format: A format or its name.
          axis: The blocked axis, one of the last two.
          tensor_scale: NVFP4's multiplier, of shape `codes.shape[:-2]`. The default is 1.
            It is positive and finite, as for `quantize`.

        >>> import numpy as np, jaxmma
        >>> q = QuantizedArray.from_codes(np.uint8([1, 7, 15]), np.uint8([128]), "mxfp4")
        >>> jaxmma.dequantize(q).tolist()
        [1.0, 12.0, -12.0]
        """
        format = Format.named(format)
        codes = _checked_codes(checks.array_like("codes", codes), format)
        axis = checks.blocked_axis(axis, codes.shape)
        scales = _checked_scales(checks.array_like("scales", scales), format)
        stored = swap_shape_if(codes.shape, axis)
        expected = swap_shape_if(formats.scales_shape(format, stored), axis)
        if scales.shape != expected:
            raise checks.ShapeError(
                f"scales has shape {scales.shape}; expected {expected} for {format} codes of "
                f"shape {codes.shape} blocked along axis {axis}"
            )
        if tensor_scale is not None:
            if not formats.has_tensor_scale(format):
                raise ValueError(
                    f"tensor_scale is for the NVFP4 formats; expected None for {format}"
                )
            tensor_scale = checks.tensor_scale(tensor_scale, codes.shape)
        leaves = _packed_leaves(codes, scales, tensor_scale, format, axis)
        return assemble(format, axis, formats.padding_for(format, stored[-1]), *leaves)

    @property
    def format(self) -> Format:
        """The number format."""
        return self._format

    @property
    def axis(self) -> int:
        """The blocked axis, counted from the end: -1 or -2."""
        return self._axis

    @property
    def shape(self) -> tuple[int, ...]:
        """The logical shape, without padding."""
        return swap_shape_if(stored_shape(self), self._axis)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of values."""
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        """float32, which is what `dequantize` gives by default."""
        return np.dtype(np.float32)

    @property
    def nbytes(self) -> int:
        """The stored size, scales included."""
        return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(self))

    @property
    def mT(self) -> QuantizedArray:
        """The array with its last two axes swapped. No data moves."""
        if self.ndim < 2:
            raise ValueError(f"mT needs two axes or more, got shape {self.shape}")
        stored_leaves(self)  # It raises if they do not fit each other.
        return swapped(self)

    @property
    def T(self) -> QuantizedArray:
        """The transpose of a matrix or a vector. No data moves."""
        if self.ndim > 2:
            raise ValueError(
                f"T would reverse all the axes of {self}, whose blocks must stay in the last two; "
                "use mT to swap those"
            )
        return self.mT if self.ndim == 2 else self

    @property
    def codes(self) -> jax.Array:
        """The elements' bit patterns: uint8, one a byte, in logical axis order."""
        data, _, _ = stored_leaves(self)
        codes: jax.Array = _unpacked(data, self._format, self._axis, self._padding)
        return codes

    @property
    def scales(self) -> jax.Array:
        """The block scales as e8m0, e4m3 or float32, in logical axis order."""
        _, scales, _ = stored_leaves(self)
        return swap_if(lax.bitcast_convert_type(scales, self._format.scale.dtype), self._axis)

    @property
    def tensor_scale(self) -> jax.Array | None:
        """NVFP4's float32 multiplier, of shape `shape[:-2]`; None for other formats."""
        return self._tensor_scale

    def storage_spec(self, spec: jax.P | jax.NamedSharding) -> Any:
        """Turns a spec over the logical axes into a matching pytree of specs, one for each leaf.

        It serves `jax.device_put`, `jax.jit` and `jax.shard_map`. Each device should get whole
        blocks; under `jax.set_mesh`, a spec that cannot give it those is a `ValueError`.
        A `NamedSharding` gives a pytree of those, checked against its own mesh.

        >>> import jax, jax.numpy as jnp, jaxmma
        >>> q = jaxmma.quantize(jnp.ones((64, 8)), "nvfp4", axis=0)
        >>> [tuple(spec) for spec in jax.tree.leaves(q.storage_spec(jax.P("model", None)))]
        [(None, 'model'), (None, 'model'), ()]
        """
        if isinstance(spec, jax.NamedSharding):
            specs = self._leaf_specs(spec.spec, spec.mesh.shape)
            return jax.tree.map(lambda own: spec.update(spec=own), specs)
        if not isinstance(spec, jax.P):
            raise TypeError(f"spec must be a PartitionSpec or a NamedSharding, got {spec!r}")
        return self._leaf_specs(spec, jax.sharding.get_abstract_mesh().shape)

    def _leaf_specs(self, spec: jax.P, mesh_shape: Mapping[str, int]) -> QuantizedArray:
        if len(spec) > self.ndim:
            raise ValueError(f"spec is {spec}; expected at most {self.ndim} entries for {self}")
        entries = leaf_entries(self, (*spec, *[None] * (self.ndim - len(spec))), None)
        _check_even(self, spec, entries, mesh_shape)
        return assemble(self._format, self._axis, self._padding, *(jax.P(*e) for e in entries))

    def block_until_ready(self) -> QuantizedArray:
        """Waits until the array has been computed, and returns it."""
        jax.block_until_ready(self)
        return self

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        """Always true, even if the array is empty or holds placeholders."""
        return True

    def __repr__(self) -> str:
        try:
            shape = ", ".join(map(str, self.shape))
        except (AttributeError, ValueError):  # JAX also builds trees of specs and placeholders.
            shape = "?"
        return f"QuantizedArray({self._format}[{shape}], axis={self._axis})"

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("a QuantizedArray has no implicit values; call jaxmma.dequantize on it")

    def tree_flatten(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        leaves = (self._data, self._scales, self._tensor_scale)
        count = 3 if formats.has_tensor_scale(self._format) else 2
        static = self._format, self._axis, self._padding
        if self._origin is not None:
            return leaves[:count], (*static, self._origin)
        return leaves[:count], shard_guard.noted(
            static, self._format.block[0], self._padding, self._axis, self._data
        )

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        # Orbax stores the keys and no static field, so the keys spell the static fields out.
        leaves, static = self.tree_flatten()
        keys = _leaf_keys(self._format.name, self._axis, self._padding)
        return list(zip(keys, leaves, strict=False)), static

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], leaves: Any) -> QuantizedArray:
        format, axis, padding, *rest = static
        q = assemble(format, axis, padding, *leaves)
        if not rest and not isinstance(static, shard_guard.Static):
            return q
        if shard_guard.maps_swapped_rows(static, q._data):
            raise ValueError(
                f"vmap maps a matrix axis of a {format} array blocked along axis -2, whose leaves "
                "hold its last two axes swapped; expected a leading axis. To map its columns, "
                "map the rows of q.mT."
            )
        origin = rest[0] if rest else shard_guard.crossed(static)
        if origin is not None and not shard_guard.is_sound(
            format.block[0], padding, q._data, origin
        ):
            q._origin = origin
        return q

    def __getstate__(self) -> dict[str, Any]:
        _check_uncut(self)
        leaves = (self._data, self._scales, self._tensor_scale)
        static = {"format": self._format.name, "axis": self._axis, "padding": self._padding}
        return static | dict(zip(_LEAF_NAMES, leaves, strict=True))

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._format = Format.named(state["format"])
        self._axis, self._padding = state["axis"], state["padding"]
        self._origin = None
        self._data, self._scales, self._tensor_scale = (state[name] for name in _LEAF_NAMES)


@functools.lru_cache(256)
def _leaf_keys(format: str, axis: int, padding: int) -> tuple[Any, ...]:
    suffix = f"{format}_axis{axis}_pad{padding}"
    return tuple(jax.tree_util.DictKey(f"{name}_{suffix}") for name in _LEAF_NAMES)


def assemble(
    format: Format, axis: int, padding: int, data: Any, scales: Any, tensor_scale: Any = None
) -> QuantizedArray:
    """Wraps stored leaves unchecked, since JAX rebuilds pytrees around arbitrary objects."""
    q = object.__new__(QuantizedArray)
    q._format, q._axis, q._padding, q._origin = format, axis, padding, None
    q._data, q._scales, q._tensor_scale = data, scales, tensor_scale
    return q


def swapped(q: QuantizedArray) -> QuantizedArray:
    """`q.mT`, unchecked."""
    return assemble(q._format, -3 - q._axis, q._padding, q._data, q._scales, q._tensor_scale)


def stored_shape(q: QuantizedArray) -> tuple[int, ...]:
    """The shape in elements with the blocked axis last. Raises if the leaves do not agree."""
    _check_uncut(q)
    format, data = q._format, tuple(q._data.shape)
    if len(data) >= -q._axis:
        shape = (*data[:-1], data[-1] * 8 // format.element.bits - q._padding)
        if (
            shape[-1] >= 0
            and data == formats.data_shape(format, shape)
            and q._scales.shape == formats.scales_shape(format, shape)
            and (q._tensor_scale is None or np.shape(q._tensor_scale) == shape[:-2])
        ):
            return shape
    raise ValueError(
        f"leaves of shapes {[np.shape(x) for x in jax.tree.leaves(q)]} do not form a {format} "
        f"array blocked along axis {q._axis}. Only the leading axes of a QuantizedArray can be "
        "mapped, scanned or indexed: its last two, the matrix axes, must stay whole. To "
        "shard them, use storage_spec and give each device whole blocks."
    )


def stored_leaves(q: QuantizedArray) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """The packed data, block scales and tensor scale, checked against each other."""
    stored_shape(q)
    expected = (np.dtype(np.uint8), q._format.scale.storage, np.dtype(np.float32))
    for name, leaf, dtype in zip(_LEAF_NAMES, q.tree_flatten()[0], expected, strict=False):
        if leaf.dtype != dtype:
            raise TypeError(
                f"the {name} leaf of a {q._format} array has dtype {leaf.dtype}; expected {dtype}. "
                "Leave QuantizedArrays out when casting a tree."
            )
    return q._data, q._scales, q._tensor_scale


def leaf_entries(q: QuantizedArray, entries: Sequence[Any], whole: Any) -> list[tuple[Any, ...]]:
    """Turns an entry for each logical axis into one for each axis of each leaf.

    A scale that spans a matrix axis gets `whole` there.
    """
    stored = swap_shape_if(tuple(entries), q._axis)
    matrix = zip(stored[-2:], q._scales.shape[-2:], strict=True)
    scales = (*stored[:-2], *(whole if count == 1 else entry for entry, count in matrix))
    return [stored, scales, stored[:-2]][: len(jax.tree.leaves(q))]


def _check_even(
    q: QuantizedArray,
    spec: jax.P,
    entries: Sequence[tuple[Any, ...]],
    mesh_shape: Mapping[str, int],
) -> None:
    for leaf, own in zip(jax.tree.leaves(q), entries, strict=True):
        for size, entry in zip(leaf.shape, own, strict=True):
            count = math.prod(mesh_shape.get(name, 1) for name in names_in(entry))
            if size % count != 0:
                raise ValueError(
                    f"spec is {spec}, which splits an axis of {q} {count} ways; expected each "
                    "device to get the same number of whole blocks"
                )


def _check_uncut(q: QuantizedArray) -> None:
    if q._origin is not None:
        raise ValueError(
            f"shard_map has split or joined a {q._format} array along an axis that ends in a "
            "partial block, which would shift its scales or drop values; expected each device to "
            "have whole blocks. Split another axis, or pad this one before quantizing."
        )


def _checked_codes(codes: Any, format: Format) -> Any:
    element = format.element
    checks.dimensions("codes", codes.shape)
    if codes.dtype not in (element.dtype, np.uint8):
        raise TypeError(
            f"codes has dtype {codes.dtype}; expected uint8 or {element.dtype} for {format}"
        )
    if not isinstance(codes, np.ndarray):
        return codes
    if codes.dtype == np.uint8 and int(codes.max(initial=0)) >> element.bits:
        raise ValueError(
            f"codes holds {codes.max()}; expected one {element.bits}-bit {format} code a byte"
        )
    return codes.view(np.uint8)


def _checked_scales(scales: Any, format: Format) -> Any:
    scale = format.scale
    if scale.storage == np.float32:
        return checks.float_array("scales", scales)
    if scales.dtype not in (scale.dtype, scale.storage):
        raise TypeError(
            f"scales has dtype {scales.dtype}; expected {scale.dtype} or its uint8 bytes "
            f"for {format}"
        )
    return scales


# Outside jit, the constants in these two would be copied to the device on every call.
@functools.partial(jax.jit, static_argnums=(3, 4), inline=True)
def _packed_leaves(
    codes: jax.Array, scales: jax.Array, tensor_scale: jax.Array | None, format: Format, axis: int
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    codes, scales, tensor_scale = checks.constant(
        (codes, scales, tensor_scale), "from_codes has no derivative for its codes or its scales"
    )
    element, storage = format.element, format.scale.storage
    if element.bits == 8 or codes.dtype == np.uint8:
        codes = lax.bitcast_convert_type(codes, jnp.uint8) & ((1 << element.bits) - 1)
    else:
        codes = codecs.encode(codes.astype(jnp.float32), element)
    padding = formats.padding_for(format, codes.shape[axis])
    data = explicit.like_argument(codecs.pack, swap_if(codes, axis), element, padding)
    if storage == np.float32:
        scales = scales.astype(storage)
    if tensor_scale is None and formats.has_tensor_scale(format):
        tensor_scale = jnp.ones(codes.shape[:-2], jnp.float32)
    return data, swap_if(lax.bitcast_convert_type(scales, storage), axis), tensor_scale


@functools.partial(jax.jit, static_argnums=(1, 2, 3), inline=True)
def _unpacked(data: jax.Array, format: Format, axis: int, padding: int) -> jax.Array:
    return swap_if(explicit.like_argument(codecs.unpack, data, format.element, padding), axis)


def _static_to_bytes(static: tuple[Any, ...]) -> bytes:
    format, axis, padding = static
    return json.dumps([format.name, axis, padding]).encode()


def _static_from_bytes(serialized: bytes | bytearray) -> tuple[Any, ...]:
    name, axis, padding = json.loads(serialized)
    return Format.named(name), axis, padding


jax.export.register_pytree_node_serialization(
    QuantizedArray,
    serialized_name="jaxmma.QuantizedArray",
    serialize_auxdata=_static_to_bytes,
    deserialize_auxdata=_static_from_bytes,
)
