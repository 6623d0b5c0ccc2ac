"""The primitive that quantizes a training tensor for the two products that contract its axes."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypedDict, TypeVar, Unpack

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn
from jax.interpreters import ad, partial_eval

from jaxmma._src.backends import conversions
from jaxmma._src.backends.cuda.quantize_groups import quantize_groups
from jaxmma._src.backends.native_quantize import native_quantize_both_axes
from jaxmma._src.backends.target import Target
from jaxmma._src.core import seeds as seeding
from jaxmma._src.core.array import assemble, swap_shape_if
from jaxmma._src.core.formats import has_independent_rows, has_tensor_scale
from jaxmma._src.core.groups import Groups
from jaxmma._src.core.operand import Operand
from jaxmma._src.core.product import QuantizeSpec
from jaxmma._src.mesh import explicit
from jaxmma._src.mesh.layout import UNKNOWN, Layout, fitted, free_devices, names
from jaxmma._src.mesh.partition import Factor, Factors, Partition, Splits, whole_blocks
from jaxmma._src.primitives import each_group, rules
from jaxmma._src.primitives.partition import conversion
from jaxmma._src.primitives.partition import groups as group_sharding
from jaxmma._src.primitives.quantize import (
    bind_quantize,
    leaf_types,
    quantize_shard,
    refuse_derivative,
)
from jaxmma._src.primitives.rules import Aval, Axes, Layouts, MeshAxes, Tree

_T = TypeVar("_T")


class _Params(TypedDict):
    tree: Tree  # Of x, its groups, and a seed for each axis.
    specs: tuple[QuantizeSpec, ...]
    implementation: str | None
    layouts: Layouts
    joins_batch: bool


def quantize_both_axes(
    x: jax.Array,
    specs: Sequence[QuantizeSpec],
    seeds: jax.Array | None,
    implementation: str | None,
    layout: Layout = UNKNOWN,
    groups: Groups | None = None,
    joins_batch: bool = False,
) -> dict[int, Operand]:
    """Every quantization that a recipe makes of one tensor.

    Args:
      x: [batch, rows, columns] in bfloat16, float16 or float32.
      specs: For axis -1, axis -2 or both. Two formats must have blocks, and no tensor scale.
      seeds: For stochastic rounding, uint32 [2, batch, 2], indexed by the axis.
      implementation: As for `quantize`.
      layout: That of x.
      groups: Those of its rows. Each is a matrix of its own, and is padded along axis -2.
      joins_batch: Whether the matrices, which hold whole blocks, are quantized as the rows of one.

    Returns:
      For each of those axes, the canonical operand whose K it is.
    """
    if seeds is not None:
        seeds = seeding.for_shard(seeds, tuple(sorted(seeding.varying_axes(x))))
    seed_of = {} if seeds is None else {spec.axis: seeds[spec.axis] for spec in specs}
    fused = tuple(spec for spec in specs if joins_batch or _has_kernel(spec, x, groups))
    operands = {}
    if fused:
        args, tree = jax.tree.flatten((x, groups, seed_of))
        leaves = both_axes_p.bind(
            *args,
            tree=tree,
            specs=fused,
            implementation=implementation,
            layouts=(layout,),
            joins_batch=joins_batch,
        )
        for spec, own in zip(fused, _for_each_spec(leaves, fused), strict=True):
            operands[spec.axis] = _operand(own, spec, x.shape, groups)
    for spec in (spec for spec in specs if spec not in fused):
        seed = seed_of.get(spec.axis)
        if groups is None:
            operands[spec.axis] = _quantize_along(x, spec, seed, implementation, layout)
        else:
            operands[spec.axis] = each_group.quantize_along(x, groups, spec, seed, implementation)
    return operands


def _has_kernel(spec: QuantizeSpec, x: jax.Array, groups: Groups | None) -> bool:
    height, length = spec.format.block
    if groups is None:
        return length is not None and not spec.must_unstack
    if has_tensor_scale(spec.format) and free_devices(explicit.mesh_of(x)) > 1:
        return False  # It would find each device's own scale for a group.
    if spec.axis == -2:  # The groups are padded, so no block spans two.
        return length is not None and (height == 1 or not has_tensor_scale(spec.format))
    return length is not None and height == 1 and spec.hadamard is None


def _for_each_spec(results: Sequence[_T], specs: Sequence[QuantizeSpec]) -> list[Sequence[_T]]:
    count = len(results) // len(specs)
    return [results[start : start + count] for start in range(0, len(results), count)]


def _operand(
    leaves: Sequence[jax.Array], spec: QuantizeSpec, shape: tuple[int, ...], groups: Groups | None
) -> Operand:
    if groups is not None:
        return each_group.as_operand(leaves, spec, shape)
    q = assemble(spec.format, spec.axis, spec.padding(shape), *leaves)
    return dataclasses.replace(Operand.stored(q).canonical([0], [1], [2]), sharing=spec.sharing)


def _quantize_along(
    x: jax.Array,
    spec: QuantizeSpec,
    seed: jax.Array | None,
    implementation: str | None,
    layout: Layout,
) -> Operand:
    if spec.hadamard is not None:
        x = spec.hadamard.apply(x, spec.axis)
    if spec.must_unstack:  # The rows become [stacked, rows], and the stack follows the batch.
        rows, count = 1 if spec.axis == -1 else 2, spec.stacked
        x = x.reshape(*x.shape[:rows], count, x.shape[rows] // count, *x.shape[rows + 1 :])
        x = jnp.moveaxis(x, rows, 1)
        joined = layout.swapped_if(spec.axis)[-2]
        stack = fitted(joined, count)
        matrix = swap_shape_if((joined[len(stack) :], layout[spec.axis]), spec.axis)
        layout = layout.of(layout[-3], stack, *matrix)
    q = bind_quantize(x, None, seed, spec.rounding_only, implementation, layout)
    return Operand.stored(q).canonical([0], range(1, x.ndim - 1), [x.ndim - 1])


def _transformed(x: jax.Array, spec: QuantizeSpec) -> jax.Array:
    """In float32, since the kernel does not round the transform either."""
    if spec.hadamard is None:
        return x
    matrices = x.astype(jnp.float32).reshape(math.prod(x.shape[:-2]), *x.shape[-2:])
    return spec.hadamard.apply(matrices, spec.axis).reshape(spec.transformed_shape(x.shape))


def _types(*args: Aval, **params: Unpack[_Params]) -> list[Aval]:
    x, groups, _ = params["tree"].unflatten(args)
    types = []
    for spec in params["specs"]:
        if groups is None:
            types += leaf_types(spec.transformed_shape(x.shape), spec)
        else:
            types += each_group.result_types(x.shape, groups, spec)
    return types


def _kernel_gains(x: jax.Array, groups: Groups | None, specs: Sequence[QuantizeSpec]) -> bool:
    """Whether the kernel for both axes beats the ordinary quantizer."""
    if groups is not None:
        needs_groups = (spec.axis == -2 or not has_independent_rows(spec.format) for spec in specs)
        return groups.segments == 1 and (any(needs_groups) or bool(specs[0].sharing))
    if specs[0].format.block[1] is None:
        return False
    # It takes float16 as a float32 copy, which only a transform makes worthwhile.
    transforms = any(spec.hadamard is not None for spec in specs)
    does_more = len(specs) > 1 or bool(specs[0].sharing)
    return x.size != 0 and (transforms or (does_more and x.dtype != jnp.float16))


def _as_one_matrix(
    quantize: Callable[..., Sequence[jax.Array]], params: _Params, *args: jax.Array
) -> list[jax.Array]:
    """Joins the batch to the rows for `quantize`, and takes its leaves apart again."""
    x, *seeds = args
    *leading, batch, rows, columns = x.shape
    if batch == 1:
        return list(quantize(*args))
    x = x.reshape(*leading, 1, batch * rows, columns)
    leaves, specs = quantize(x, *(seed[..., :1, :] for seed in seeds)), params["specs"]
    factors = _result_factors(x.ndim, specs)
    return [conversion.split_batch(*each, batch) for each in zip(leaves, factors, strict=True)]


def _lower(target: Target, *args: jax.Array, **params: Unpack[_Params]) -> list[jax.Array]:
    if params["joins_batch"]:
        params["joins_batch"] = False
        return _as_one_matrix(functools.partial(_lower, target, **params), params, *args)
    x, groups, seeds = params["tree"].unflatten(args)
    specs, implementation = (
        conversions.for_target(target, params["specs"]),
        params["implementation"],
    )
    if _kernel_gains(x, groups, specs) and conversions.fuses_both_axes(
        target, x, bool(seeds), specs, implementation
    ):
        if groups is None:
            return native_quantize_both_axes(x, seeds, specs)
        return quantize_groups(x, groups, seeds, specs)

    def one_axis(spec: QuantizeSpec, seed: jax.Array | None) -> object:
        if groups is not None:
            return each_group.quantize_along(x, groups, spec, seed, implementation)
        return bind_quantize(_transformed(x, spec), None, seed, spec.rounding_only, implementation)

    return jax.tree.leaves([one_axis(spec, seeds.get(spec.axis)) for spec in specs])


def shard_sizes(shape: tuple[int, ...], specs: Sequence[QuantizeSpec]) -> dict[Factor, list[int]]:
    """What the shards of a dense tensor must divide."""
    sizes = conversion.sizes(shape, specs[0].format)
    for spec in specs:
        for factor, own in conversion.sizes(shape, spec.format, spec.axis).items():
            sizes[factor] += own
        group = spec.hadamard.size if spec.hadamard else None
        sizes[spec.axis].append(whole_blocks(shape[spec.axis], group))
    return sizes


def _result_factors(rank: int, specs: Sequence[QuantizeSpec]) -> list[Factors]:
    return [own for s in specs for own in conversion.leaf_factors(rank, s.format, s.axis)]


def _partition(
    on_device: rules.OnDevice, *args: Aval, **params: Unpack[_Params]
) -> Partition | None:
    (x, groups, seeds), specs = params["tree"].unflatten(args), params["specs"]
    if groups is not None:
        shares_scales = has_tensor_scale(specs[0].format)
        return None if shares_scales else _partition_groups(on_device, args, params)
    return Partition(
        [conversion.value_factors(x.ndim), *[conversion.seed_factors(x.ndim)] * len(seeds)],
        _result_factors(x.ndim, specs),
        shard_sizes(x.shape, specs),
        (0, len(args)),
        functools.partial(_run_shard, on_device, params),
    )


def _partition_groups(
    on_device: rules.OnDevice, args: Sequence[Aval], params: _Params
) -> Partition:
    (x, groups, seeds), specs = params["tree"].unflatten(args), params["specs"]
    padded = any(spec.axis == -2 for spec in specs)
    sizes = shard_sizes(x.shape, specs)
    sizes[-2] = [x.shape[-2], *group_sharding.row_sizes(groups, padded)]  # Padding makes blocks.

    def run(splits: Splits, _: Splits, *args: jax.Array) -> Sequence[jax.Array]:
        x, groups, seeds = params["tree"].unflatten(args)
        across = names(conversion.matrix_split(splits))
        seeds = {axis: seeding.for_shard(seed, across) for axis, seed in seeds.items()}
        leaves, tree = jax.tree.flatten((x, group_sharding.share(groups, splits[-2]), seeds))
        return on_device(*leaves, tree=tree)

    given = [conversion.value_factors(x.ndim), group_sharding.size_factors(groups, -2)]
    return Partition(
        [*given, *[conversion.seed_factors(x.ndim)] * len(seeds)],
        _result_factors(x.ndim, specs),
        sizes,
        (0, len(args)),
        run,
    )


def _run_shard(
    on_device: rules.OnDevice, params: _Params, splits: Splits, _: Splits, *args: jax.Array
) -> Sequence[jax.Array]:
    if params["joins_batch"]:
        splits = splits | {-3: (), -2: splits[-3] + splits[-2]}
    format, across = params["specs"][0].format, names(conversion.matrix_split(splits))
    if not (across and (has_tensor_scale(format) or format.block[1] is None)):
        return on_device(args[0], *(seeding.for_shard(seed, across) for seed in args[1:]))
    quantize = functools.partial(_with_shared_scales, params, splits)
    return _as_one_matrix(quantize, params, *args) if params["joins_batch"] else quantize(*args)


def _with_shared_scales(params: _Params, splits: Splits, *args: jax.Array) -> list[jax.Array]:
    """A scale that spans devices is agreed between a pass that measures and one that rounds."""
    x, _, seeds = params["tree"].unflatten(args)
    leaves: list[jax.Array] = []
    for spec in params["specs"]:
        values, seed = _transformed(x, spec), seeds.get(spec.axis)
        leaves += quantize_shard(
            splits, values, None, seed, spec.rounding_only, params["implementation"]
        )
    return leaves


def _batch(
    args: Sequence[jax.Array], axes: Axes, mesh_axes: MeshAxes, **params: Unpack[_Params]
) -> rules.Batched:
    if params["tree"].unflatten(args)[1] is not None:
        return rules.one_at_a_time(both_axes_p, args, axes, **params)
    return rules.over_leading_axes(both_axes_p, args, axes, mesh_axes, **params)


def drop_unused_axes(used: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    """Under `jax.checkpoint`, each pass needs only one of the axes."""
    equation: JaxprEqn = rest[-1]  # From jax 0.12, the live inputs come before it.
    specs = equation.params["specs"]
    wanted = [any(share) for share in _for_each_spec(used, specs)]
    if not any(wanted):
        return [False] * len(equation.invars), None
    results = itertools.compress(_for_each_spec(equation.outvars, specs), wanted)
    params = equation.params | {"specs": tuple(itertools.compress(specs, wanted))}
    smaller = equation.replace(outvars=[v for share in results for v in share], params=params)
    return [True] * len(equation.invars), smaller


both_axes_p = rules.define("jaxmma_quantize_both_axes", _lower, _partition)
both_axes_p.def_abstract_eval(_types)
rules.def_batching(both_axes_p, _batch)
ad.primitive_jvps[both_axes_p] = functools.partial(refuse_derivative, both_axes_p)
partial_eval.dce_rules[both_axes_p] = drop_unused_axes
