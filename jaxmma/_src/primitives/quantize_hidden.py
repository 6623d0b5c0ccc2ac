"""The primitive that quantizes 16-bit values that are never stored.

They are a hidden layer, its halves' gradients, or the rows that a mixture copies from its tokens.
"""

import functools
from collections.abc import Sequence
from typing import TypedDict, Unpack

import jax
from jax.interpreters import ad, partial_eval

from jaxmma._src.backends import conversions
from jaxmma._src.backends.cuda import quantize_hidden as kernel
from jaxmma._src.backends.cuda.quantize_copies import gathers, quantize_copies
from jaxmma._src.backends.target import Target
from jaxmma._src.core.formats import has_local_scales
from jaxmma._src.core.groups import Groups
from jaxmma._src.core.hidden import Hidden
from jaxmma._src.core.operand import Operand
from jaxmma._src.core.product import QuantizeSpec
from jaxmma._src.mesh import explicit
from jaxmma._src.mesh.layout import Layout, free_devices
from jaxmma._src.mesh.partition import Partition
from jaxmma._src.primitives import both_axes, rules
from jaxmma._src.primitives.gather import Copies
from jaxmma._src.primitives.partition import conversion
from jaxmma._src.primitives.quantize import refuse_derivative
from jaxmma._src.primitives.rules import Aval, Axes, Layouts, MeshAxes, Tree

Computed = Hidden | Copies


class _Params(TypedDict):
    tree: Tree  # Of what is computed, and its groups.
    specs: tuple[QuantizeSpec, ...]
    implementation: str | None
    layouts: Layouts


def can_fuse(hidden: Computed, specs: Sequence[QuantizeSpec], groups: Groups | None) -> bool:
    """Whether a tile of values decides its own scales, and is rounded as it is."""
    if groups is not None:
        is_split = groups.segments > 1 or free_devices(explicit.mesh_of(hidden)) > 1
        if is_split or any(spec.axis == -1 and spec.format.block[0] != 1 for spec in specs):
            return False
    return all(has_local_scales(spec.format) and spec.hadamard is None for spec in specs)


def bind_quantize_hidden(
    hidden: Computed,
    specs: Sequence[QuantizeSpec],
    implementation: str | None,
    layout: Layout,
    groups: Groups | None,
) -> list[dict[int, Operand]]:
    """`quantize_both_axes` of each of `hidden.values()`, for specs that `can_fuse`."""
    args, tree = jax.tree.flatten((hidden, groups))
    options = {"specs": tuple(specs), "implementation": implementation, "layouts": (layout,)}
    leaves = iter(quantize_hidden_p.bind(*args, tree=tree, **options))
    arrays: list[dict[int, Operand]] = [{} for _ in range(hidden.count)]
    for spec in specs:
        format, is_padded = spec.format, groups is not None and spec.axis == -2
        block = (1, *(size or 1 for size in format.block))
        padding = 0 if is_padded else spec.padding(hidden.shape)
        for along in arrays:
            encoding = format.element, format.scale, block, padding, spec.sharing
            along[spec.axis] = Operand(next(leaves), next(leaves), None, *encoding)
    return arrays


def _in_steps(*args: jax.Array, **params: Unpack[_Params]) -> list[jax.Array]:
    hidden, groups = params["tree"].unflatten(args)
    specs, options = params["specs"], (params["implementation"], params["layouts"][0], groups)
    arrays = [both_axes.quantize_both_axes(x, specs, None, *options) for x in hidden.values()]
    return jax.tree.leaves([along[spec.axis] for spec in specs for along in arrays])


def _types(*args: Aval, **params: Unpack[_Params]) -> list[Aval]:
    hidden, groups = params["tree"].unflatten(args)
    types = (kernel.leaf_types(hidden.shape, groups, spec) for spec in params["specs"])
    return [rules.result_type(x.shape, x.dtype) for own in types for x in own * hidden.count]


def _lower(target: Target, *args: jax.Array, **params: Unpack[_Params]) -> list[jax.Array]:
    (hidden, groups), specs = params["tree"].unflatten(args), params["specs"]
    own_specs, implementation = conversions.for_target(target, specs), params["implementation"]
    if isinstance(hidden, Copies):
        copies = hidden.x, hidden.routing, hidden.weights
        if groups is not None and hidden.native and gathers(target, *copies, specs):
            return quantize_copies(*copies, groups, own_specs)
    elif kernel.can_read(hidden) and conversions.fuses_hidden(
        target, hidden, specs, implementation
    ):
        return kernel.quantize_hidden(hidden, groups, own_specs)
    return _in_steps(*args, **params)


def _partition(
    on_device: rules.OnDevice, *args: Aval, **params: Unpack[_Params]
) -> Partition | None:
    (hidden, groups), specs = params["tree"].unflatten(args), params["specs"]
    if groups is not None:
        return None
    leaves = (conversion.leaf_factors(3, spec.format, spec.axis) for spec in specs)
    return Partition(
        [conversion.value_factors(3)] * len(args),
        [factors for own in leaves for factors in own * hidden.count],
        both_axes.shard_sizes(hidden.shape, specs),
        (0, len(args)),
        lambda before, after, *shards: on_device(*shards),
    )


def _batch(
    args: Sequence[jax.Array], axes: Axes, mesh_axes: MeshAxes, **params: Unpack[_Params]
) -> rules.Batched:
    steps = functools.partial(_in_steps, **params)
    return rules.batch_through(steps, args, axes, mesh_axes, params["layouts"])


quantize_hidden_p = rules.define("jaxmma_quantize_hidden", _lower, _partition)
quantize_hidden_p.def_abstract_eval(_types)
rules.def_batching(quantize_hidden_p, _batch)
ad.primitive_jvps[quantize_hidden_p] = functools.partial(refuse_derivative, quantize_hidden_p)
partial_eval.dce_rules[quantize_hidden_p] = both_axes.drop_unused_axes
