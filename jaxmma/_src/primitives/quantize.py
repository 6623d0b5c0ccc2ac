"""The quantize and dequantize primitives. Both work on matrices with any leading axes."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad

from jaxmma._src.backends import conversions
from jaxmma._src.backends.target import Target
from jaxmma._src.core import formats
from jaxmma._src.core.array import QuantizedArray, assemble, block_types, swap_shape_if
from jaxmma._src.core.product import QuantizeSpec
from jaxmma._src.mesh.layout import UNKNOWN, Layout
from jaxmma._src.mesh.partition import Partition, Splits
from jaxmma._src.primitives import rules
from jaxmma._src.primitives.partition import conversion
from jaxmma._src.primitives.rules import Aval, Tangent, Tree


def bind_quantize(
    x: jax.Array,
    tensor_scale: jax.Array | None,
    seed: jax.Array | None,
    spec: QuantizeSpec,
    implementation: str | None,
    layout: Layout = UNKNOWN,
) -> QuantizedArray:
    args, tree = jax.tree.flatten((x, tensor_scale, seed))
    leaves = quantize_p.bind(
        *args, tree=tree, spec=spec, implementation=implementation, layouts=(layout,)
    )
    return assemble(
        spec.format, spec.axis, formats.padding_for(spec.format, x.shape[spec.axis]), *leaves
    )


def bind_dequantize(
    q: QuantizedArray, dtype: np.dtype[Any], implementation: str | None, layout: Layout = UNKNOWN
) -> jax.Array:
    """`layout` is that of the values."""
    # Parameters outlive a call, so this tree must not remember the leaves' shapes.
    leaves, tree = jax.tree.leaves(q), jax.tree.structure(jax.tree.map(lambda _: 0, q))
    values: jax.Array
    (values,) = dequantize_p.bind(
        *leaves,
        tree=tree,
        dtype=dtype,
        implementation=implementation,
        layouts=(layout.swapped_if(q.axis),),
    )
    return values


def _lower_quantize(
    target: Target,
    *args: jax.Array,
    tree: Tree,
    spec: QuantizeSpec,
    implementation: str | None,
    **_: object,
) -> list[jax.Array]:
    x, tensor_scale, seed = tree.unflatten(args)
    return conversions.run_quantize(target, x, tensor_scale, seed, spec, implementation)


def quantize_shard(
    splits: Splits,
    x: jax.Array,
    tensor_scale: jax.Array | None,
    seed: jax.Array | None,
    spec: QuantizeSpec,
    implementation: str | None,
) -> Sequence[jax.Array]:
    def local(
        x: jax.Array, tensor_scale: jax.Array | None, seed: jax.Array | None
    ) -> Sequence[jax.Array]:
        return jax.tree.leaves(bind_quantize(x, tensor_scale, seed, spec, implementation))

    return conversion.quantize_shard(local, splits, x, tensor_scale, seed, spec)


def _partition_quantize(
    _on_device: rules.OnDevice,
    *args: Aval,
    tree: Tree,
    spec: QuantizeSpec,
    implementation: str | None,
    **_: object,
) -> Partition:
    x, tensor_scale, seed = tree.unflatten(args)
    values = conversion.value_factors(x.ndim)
    given = ((x, values), (tensor_scale, values[:-2]), (seed, conversion.seed_factors(x.ndim)))

    def run(splits: Splits, _: Splits, *args: jax.Array) -> Sequence[jax.Array]:
        x, tensor_scale, seed = tree.unflatten(args)
        return quantize_shard(splits, x, tensor_scale, seed, spec, implementation)

    return Partition(
        [factors for arg, factors in given if arg is not None],
        conversion.leaf_factors(x.ndim, spec.format, spec.axis),
        conversion.sizes(x.shape, spec.format, spec.axis),
        (0, len(args)),
        run,
    )


def leaf_types(shape: tuple[int, ...], spec: QuantizeSpec) -> list[Aval]:
    format, shape = spec.format, swap_shape_if(shape, spec.axis)
    types = [rules.result_type(x.shape, x.dtype) for x in block_types(format, shape)]
    if formats.has_tensor_scale(format):
        types.append(rules.result_type(shape[:-2], jnp.float32))
    return types


def refuse_derivative(
    primitive: Primitive,
    primals: Sequence[jax.Array],
    tangents: Sequence[Tangent],
    **params: object,
) -> rules.Derivative:
    if any(type(tangent) is not ad.Zero for tangent in tangents):
        raise TypeError(
            "jaxmma.quantize has no derivative. To train through a low-precision product, pass "
            "plain arrays to scaled_dot with recipe=, which has first derivatives only. To treat "
            "the result as a constant, quantize jax.lax.stop_gradient(x)."
        )
    return rules.constant_jvp(primitive, primals, tangents, **params)


def _lower_dequantize(
    target: Target,
    *leaves: jax.Array,
    tree: Tree,
    dtype: np.dtype[Any],
    implementation: str | None,
    **_: object,
) -> list[jax.Array]:
    return [conversions.run_dequantize(target, tree.unflatten(leaves), dtype, implementation)]


def _partition_dequantize(
    _on_device: rules.OnDevice,
    *leaves: Aval,
    tree: Tree,
    dtype: np.dtype[Any],
    implementation: str | None,
    **_: object,
) -> Partition:
    q = tree.unflatten(leaves)
    return Partition(
        conversion.leaf_factors(q.ndim, q.format, q.axis),
        [conversion.value_factors(q.ndim)],
        conversion.sizes(q.shape, q.format, q.axis),
        (0, len(leaves)),
        lambda _, __, *leaves: [bind_dequantize(tree.unflatten(leaves), dtype, implementation)],
    )


def _dequantize_types(
    *leaves: Aval, tree: Tree, dtype: np.dtype[Any], **params: object
) -> list[Aval]:
    return [rules.result_type(tree.unflatten(leaves).shape, dtype)]


quantize_p = rules.define("jaxmma_quantize", _lower_quantize, _partition_quantize)
quantize_p.def_abstract_eval(lambda x, *_, spec, **params: leaf_types(x.shape, spec))
ad.primitive_jvps[quantize_p] = functools.partial(refuse_derivative, quantize_p)
rules.def_leading_axes(quantize_p)

dequantize_p = rules.define("jaxmma_dequantize", _lower_dequantize, _partition_dequantize)
dequantize_p.def_abstract_eval(_dequantize_types)
ad.primitive_jvps[dequantize_p] = functools.partial(rules.constant_jvp, dequantize_p)
rules.def_leading_axes(dequantize_p)
