"""The quantizer that computes a hidden layer or its gradients as it reads."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxmma._src.backends import ffi
from jaxmma._src.backends.cuda.layers import NO_BUFFER
from jaxmma._src.backends.cuda.products import table_type
from jaxmma._src.core.array import block_types, swap_shape_if
from jaxmma._src.core.groups import ALIGNMENT, Groups
from jaxmma._src.core.hidden import Hidden
from jaxmma._src.core.product import QuantizeSpec

_AXES = (-1, -2)
_AXIS_RESULTS = 4  # Data, scales, and two buffers that only a tensor scale needs.


def can_read(hidden: Hidden) -> bool:
    """Whether the halves are bfloat16, in rows of whole 16 bytes."""
    gate = hidden.gate
    return bool(gate.dtype == jnp.bfloat16 and gate.size != 0 and gate.shape[-1] % 8 == 0)


def leaf_types(
    shape: tuple[int, ...], groups: Groups | None, spec: QuantizeSpec
) -> list[jax.ShapeDtypeStruct]:
    """The data and scales of one array of this shape."""
    if groups is None:
        return block_types(spec.format, swap_shape_if(shape, spec.axis))
    return block_types(spec.format, groups.oriented_shape(shape[-1], spec.axis))


def quantize_hidden(
    hidden: Hidden, groups: Groups | None, specs: Sequence[QuantizeSpec]
) -> list[jax.Array]:
    """For each spec, the data and scales of each array in turn."""
    inputs = hidden.gate, hidden.up, ffi.or_empty(hidden.cotangent)
    activation = ffi.activation(hidden.activation)
    return call_computing(
        "hidden", inputs, hidden.shape, hidden.count, groups, specs, activation=activation
    )


def call_computing(
    handler: str,
    inputs: Sequence[jax.Array],
    shape: tuple[int, ...],
    count: int,
    groups: Groups | None,
    specs: Sequence[QuantizeSpec],
    **attributes: Any,
) -> list[jax.Array]:
    """For a handler that makes `count` arrays of this shape from its inputs."""
    types = {axis: [NO_BUFFER] * _AXIS_RESULTS for axis in _AXES}
    for spec in specs:
        types[spec.axis][:2] = leaf_types(shape, groups, spec)
    table = NO_BUFFER if groups is None else table_type(groups, groups.capacity(ALIGNMENT))
    _, *results = jax.ffi.ffi_call(
        f"jaxmma_quantize_{handler}", [table, *(types[-1] + types[-2]) * count]
    )(
        *inputs,
        ffi.or_empty(None if groups is None else groups.sizes),
        ffi.or_empty(None),
        **attributes,
        **ffi.axis_formats(specs),
    )
    starts = (
        (len(_AXES) * array + _AXES.index(spec.axis)) * _AXIS_RESULTS
        for spec in specs
        for array in range(count)
    )
    return [leaf for start in starts for leaf in results[start : start + 2]]
