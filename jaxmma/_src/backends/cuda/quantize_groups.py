"""Quantizes each group of a training tensor's rows, along both axes from one read."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp

from jaxmma._src.backends import ffi
from jaxmma._src.backends.cuda.products import table_type
from jaxmma._src.core import formats
from jaxmma._src.core.array import block_types
from jaxmma._src.core.groups import ALIGNMENT, Groups
from jaxmma._src.core.hadamard import Hadamard
from jaxmma._src.core.product import QuantizeSpec


def quantize_groups(
    x: jax.Array,
    groups: Groups,
    seeds: Mapping[int, jax.Array],
    specs: Sequence[QuantizeSpec],
) -> list[jax.Array]:
    """For each axis of [1, rows, columns]: data, scales and, for NVFP4, the post-scale."""
    has_post_scale = formats.has_tensor_scale(specs[0].format)
    wanted = {each.axis: each for each in specs}
    types = [table_type(groups, groups.capacity(ALIGNMENT))]
    for axis in (-1, -2):
        format = wanted.get(axis, specs[0]).format
        shape = groups.oriented_shape(x.shape[2], axis) if axis in wanted else (0, 0, 0)
        post_scales = groups.count if has_post_scale and axis in wanted else 0
        types += [
            *block_types(format, shape),
            jax.ShapeDtypeStruct((post_scales,), jnp.float32),
            jax.ShapeDtypeStruct((post_scales,), jnp.uint32),
        ]
    hadamard = (wanted[-2].hadamard if -2 in wanted else None) or Hadamard(1, 1)
    _, *results = jax.ffi.ffi_call("jaxmma_quantize_groups", types)(
        x.astype(jnp.float32) if x.dtype == jnp.float16 else x,
        groups.sizes,
        *(ffi.or_empty(seeds.get(axis)).reshape(-1) for axis in (-1, -2)),
        column_hadamard=ffi.transform(hadamard),
        **ffi.axis_formats(specs),
    )
    leaves = []
    for axis in wanted:
        data, scales, tensor_scales, _ = results[:4] if axis == -1 else results[4:]
        leaves += [data, scales]
        if has_post_scale:
            leaves.append(groups.post_scale(tensor_scales.reshape(-1, 1, 1), axis))
    return leaves
