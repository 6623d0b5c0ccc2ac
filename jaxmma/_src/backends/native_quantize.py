"""Quantize and dequantize through the handlers, which have the same names on CPU and CUDA."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmma._src.backends import ffi
from jaxmma._src.core import checks, formats
from jaxmma._src.core.array import QuantizedArray, block_types, stored_shape, swap_shape_if
from jaxmma._src.core.formats import Format
from jaxmma._src.core.hadamard import Hadamard
from jaxmma._src.core.operand import Operand
from jaxmma._src.core.product import QuantizeSpec


def _matrices(
    format: Format, axis: int, shape: tuple[int, ...], join: bool
) -> tuple[int, int, int]:
    """[batch, rows, K]. Independent rows form one matrix, so that small ones fill the tiles."""
    batch, (rows, k) = math.prod(shape[:-2]), shape[-2:]
    independent = formats.has_independent_rows(format)
    if join and independent and axis == -1 and batch * rows <= checks.MAX_DIMENSION:
        return 1, batch * rows, k
    return batch, rows, k


def _results(
    format: Format, shape: tuple[int, ...], measures: bool = True
) -> list[jax.ShapeDtypeStruct]:
    """The handler's results for [batch, rows, K]: the three leaves, then its workspace."""
    tensor_scales = shape[0] * formats.has_tensor_scale(format)
    # Scales that span more than a tile need a first pass, which leaves its maxima here.
    maxima = tensor_scales * measures
    if format.block[1] is None:
        maxima = math.prod(formats.scales_shape(format, shape))
    return [
        *block_types(format, shape),
        jax.ShapeDtypeStruct((tensor_scales,), jnp.float32),
        jax.ShapeDtypeStruct((maxima,), jnp.uint32),
    ]


def _leaves(
    format: Format, stored: tuple[int, ...], results: Sequence[jax.Array]
) -> list[jax.Array]:
    data, scales, tensor_scale, _ = results
    leaves = [
        data.reshape(formats.data_shape(format, stored)),
        scales.reshape(formats.scales_shape(format, stored)),
    ]
    if formats.has_tensor_scale(format):
        leaves.append(tensor_scale.reshape(stored[:-2]))
    return leaves


def native_quantize(
    x: jax.Array, tensor_scale: jax.Array | None, seed: jax.Array | None, spec: QuantizeSpec
) -> list[jax.Array]:
    format = spec.format
    stored = swap_shape_if(x.shape, spec.axis)
    shape = _matrices(format, spec.axis, stored, join=seed is None)
    results = jax.ffi.ffi_call("jaxmma_quantize", _results(format, shape, tensor_scale is None))(
        x.reshape(swap_shape_if(shape, spec.axis)),
        ffi.or_empty(tensor_scale).reshape(-1),
        ffi.or_empty(seed).reshape(-1),
        format=ffi.encoding(format.element, format.scale, format.block),
        transposed=spec.axis == -2,
        floor_scales=spec.floor_scales,
    )
    return _leaves(format, stored, results)


def native_quantize_both_axes(
    x: jax.Array, seeds: Mapping[int, jax.Array], specs: Sequence[QuantizeSpec]
) -> list[jax.Array]:
    """The leaves of each axis, from one read. Their formats have blocks."""
    x = x.astype(jnp.float32) if x.dtype == jnp.float16 else x
    matrices = x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:])
    types = dict.fromkeys((-1, -2), _results(specs[0].format, (0, 0, 0)))
    hadamards = dict.fromkeys((-1, -2), Hadamard(1, 1))
    for spec in specs:
        stored = swap_shape_if(spec.transformed_shape(matrices.shape), spec.axis)
        types[spec.axis] = _results(spec.format, stored)
        hadamards[spec.axis] = spec.hadamard or hadamards[spec.axis]

    results = jax.ffi.ffi_call("jaxmma_quantize_both_axes", [*types[-1], *types[-2]])(
        matrices,
        *(ffi.or_empty(seeds.get(axis)).reshape(-1) for axis in (-1, -2)),
        row_hadamard=ffi.transform(hadamards[-1]),
        column_hadamard=ffi.transform(hadamards[-2]),
        **ffi.axis_formats(specs),
    )
    leaves = []
    for spec in specs:
        stored = swap_shape_if(spec.transformed_shape(x.shape), spec.axis)
        leaves += _leaves(spec.format, stored, results[:4] if spec.axis == -1 else results[4:])
    return leaves


def native_dequantize(q: QuantizedArray, dtype: np.dtype[Any]) -> jax.Array:
    stored = stored_shape(q)
    rank = len(stored)
    joined = _matrices(q.format, q.axis, stored, join=True)[1] != stored[-2]
    first_free = 0 if joined else rank - 2
    operand = Operand.stored(q).canonical(
        range(first_free), range(first_free, rank - 1), [rank - 1]
    )
    return decode(operand, dtype, q.axis).reshape(q.shape)


def decode(operand: Operand, dtype: np.dtype[Any], axis: int = -1) -> jax.Array:
    """The values of a canonical operand with known blocks, with K along `axis`."""
    result = jax.ShapeDtypeStruct(swap_shape_if(operand.shape, axis), dtype)
    return jax.ffi.ffi_call("jaxmma_dequantize", result)(
        *ffi.buffers(operand), encoding=ffi.operand_encoding(operand), transposed=axis == -2
    )
