"""What the primitives' rules have in common."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval
from jax.typing import DTypeLike

from jaxmma._src.backends import build, debug, planner
from jaxmma._src.backends.target import Target, lowering_target, tell_gpus_apart
from jaxmma._src.mesh import auto, explicit, internals
from jaxmma._src.mesh.layout import UNKNOWN, Layout, names, shards
from jaxmma._src.mesh.partition import Partition, Splits, in_shard_map

_KERNEL_PLATFORMS = ("cpu", "cuda")
_CUT_BLOCK = (
    "a mesh splits an axis inside its blocks, so the array is gathered along it; give each device "
    "a whole number of blocks (with a recipe, also along the tokens)"
)

Aval: TypeAlias = jax.core.ShapedArray
Tree: TypeAlias = jax.tree_util.PyTreeDef
Tangent: TypeAlias = jax.Array | ad.Zero
Axes = Sequence[int | None]  # For each array, the axis that `vmap` maps, if any.
MeshAxes = tuple[str, ...]  # Those that split that axis.
Batched = tuple[Sequence[jax.Array], Axes]
Derivative = tuple[Sequence[jax.Array], Sequence[Tangent]]
Layouts = tuple[Layout, ...]  # For a product: those of lhs, rhs and the result, all canonical.
UNPLACED: Layouts = (UNKNOWN,) * 3
OnDevice = Callable[..., Sequence[jax.Array]]  # Computes a primitive on the shards of one device.


def _varying_axes(types: Iterable[Any]) -> frozenset[str]:
    return frozenset().union(*(type.manual_axis_type.varying for type in types))


class _Primitive(Primitive):
    """Inside `shard_map`, its arguments and results vary over the same mesh axes.

    Casting the arguments is what makes `grad` sum over devices for one that they share.
    """

    multiple_results = True
    skip_canonicalization = True  # Or JAX would refuse what `explicit.with_explicit_types` returns.

    def bind(self, *args: Any, **params: Any) -> Any:
        tell_gpus_apart(self)
        axes = _varying_axes(map(jax.typeof, args))

        def vary(x: Any) -> Any:
            missing = tuple(sorted(axes - _varying_axes([jax.typeof(x)])))
            return lax.pcast(x, missing, to="varying") if missing else x

        return super().bind(*(map(vary, args) if axes else args), **params)  # type: ignore[no-untyped-call]

    def def_abstract_eval(self, result_types: Callable[..., Sequence[Any]]) -> Any:
        def with_mesh(*args: Any, **params: Any) -> Sequence[Any]:
            results, first = result_types(*args, **params), args[0]
            mesh = jax.sharding.get_abstract_mesh()
            if mesh.empty:
                return results
            local = jax.NamedSharding(mesh, jax.P())
            return [
                x.update(sharding=local, manual_axis_type=first.manual_axis_type) for x in results
            ]

        return super().def_abstract_eval(with_mesh)  # type: ignore[no-untyped-call]


def _lowered(ctx: mlir.LoweringRuleContext, function: Callable[..., Any], args: Any) -> Any:
    return mlir.lower_fun(lambda *args: function(*explicit.without_explicit_types(args)))(
        ctx, *args
    )


def without_dead_code(function: OnDevice, *args: jax.Array) -> Sequence[jax.Array]:
    """Calls a function within a lowering, where JAX would emit even what no result needs."""
    traced = jax.make_jaxpr(function)(*args)
    used = [True] * len(traced.out_avals)
    jaxpr, _ = partial_eval.dce_jaxpr(traced.jaxpr, used, instantiate=True)
    results: Sequence[jax.Array] = jax.core.eval_jaxpr(jaxpr, traced.consts, *args)
    return results


def _lower_on_auto_axes(
    ctx: mlir.LoweringRuleContext,
    partition: Partition,
    label: str,
    target: Target,
    args: Sequence[Any],
) -> Any:
    """What XLA's partitioner asks for cannot call the host, so a rescue count is passed out."""
    counting, device = debug.is_counting(), target.abstract_device
    label = f"{label} {target} {target.sms} {build.fingerprint()}"

    def run(before: Splits, after: Splits, *args: jax.Array) -> Sequence[jax.Array]:
        with debug.collect_rescues() as tallies:
            share = functools.partial(partition.run, before, after)
            if not counting:
                return without_dead_code(share, *args)
            results = share(*args)
        tally = sum(tallies, start=jnp.zeros(2, jnp.int32))
        return [*results, lax.psum(tally, names(itertools.chain(*before.values())))]

    if not counting:
        return auto.lower(ctx, dataclasses.replace(partition, run=run), label, device, *args)

    def report(tally: jax.Array) -> Sequence[jax.Array]:
        debug.report_rescues(lambda: tally)
        return ()

    counted = dataclasses.replace(partition, results=[*partition.results, (None,)], run=run)
    tally_type = ctx.avals_out[0].update(shape=(2,), dtype=jnp.dtype(jnp.int32), sharding=None)
    with_tally = ctx.replace(avals_out=[*ctx.avals_out, tally_type])
    *results, tally = auto.lower(with_tally, counted, label, device, *args)
    mlir.lower_fun(report)(ctx.replace(avals_in=[tally_type], avals_out=[]), tally)
    return results


def define(
    name: str,
    lower: Callable[..., Sequence[jax.Array]],
    partition: Callable[..., Partition | None] | None = None,
    expand: Callable[..., Sequence[jax.Array]] | None = None,
) -> Primitive:
    """A primitive with several results that lowers to `lower(target, *args, **params)`.

    On several devices, `partition(on_device, *types, **params)` divides it, or else
    `expand(*args, **params)` restates it in other primitives. Either needs a parameter `layouts`.
    Where `partition` gives None, every device computes the whole.
    """
    primitive: Any = _Primitive(name)

    @functools.lru_cache(maxsize=1024)
    def compiled(**params: Any) -> Any:
        return jax.jit(functools.partial(primitive.bind, **params))

    def run_eagerly(*args: Any, **params: Any) -> Any:
        with jax.disable_jit(False):
            return compiled(**params)(*args)

    def rule(platform: str, ctx: mlir.LoweringRuleContext, *args: Any, **params: Any) -> Any:
        target = lowering_target(platform, ctx)
        types: Sequence[Any] = (*ctx.avals_in, *ctx.avals_out)
        layouts = params.get("layouts", (UNKNOWN,))
        is_explicit = shards(layouts[0].explicit) > 1
        # Elsewhere there is no kernel to call, and XLA can split its own operations.
        is_auto = platform in _KERNEL_PLATFORMS and not target.exporting and auto.applies(ctx)
        target = dataclasses.replace(target, is_partitioned=is_auto)
        if expand is not None and (is_explicit or is_auto):
            return _lowered(ctx, functools.partial(expand, **params), args)
        if partition is not None and all(math.prod(x.shape) != 0 for x in types):
            local = params | {"layouts": (UNKNOWN,) * len(layouts)}
            if is_explicit:  # Auto axes may remain, so each share is a primitive again.
                on_device = functools.partial(primitive.bind, **local)
                divided = partition(on_device, *ctx.avals_in, **params)
                assert divided is not None, "only what can be divided has layouts"
                if divided.cuts_a_block(layouts):
                    planner.warn_slow_path(_CUT_BLOCK)
                # As a function, it is written and parsed once for all the layers that call it.
                shares = jax.jit(functools.partial(in_shard_map, divided, layouts))
                return _lowered(ctx, shares, args)
            on_device = functools.partial(lower, target, **local)
            if is_auto and (divided := partition(on_device, *ctx.avals_in, **params)):
                if not (obstacle := auto.obstacle()):
                    return _lower_on_auto_axes(ctx, divided, f"{name} {params}", target, args)
                planner.warn_slow_path(obstacle)
        return _lowered(ctx, functools.partial(lower, target, **params), args)

    primitive.def_impl(run_eagerly)
    mlir.register_lowering(primitive, functools.partial(rule, "this platform"))
    for platform in _KERNEL_PLATFORMS:
        mlir.register_lowering(primitive, functools.partial(rule, platform), platform=platform)
    return cast(Primitive, primitive)


def result_type(shape: Sequence[int], dtype: DTypeLike) -> Aval:
    return Aval(tuple(shape), jnp.dtype(dtype))


def mapped_size(args: Sequence[jax.Array], axes: Axes) -> int:
    return next(x.shape[axis] for x, axis in zip(args, axes, strict=True) if axis is not None)


def to_front(args: Sequence[jax.Array], axes: Axes, size: int) -> list[jax.Array]:
    """Gives every argument the mapped axis as its first."""
    return [
        jnp.broadcast_to(x, (size, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(args, axes, strict=True)
    ]


def def_batching(primitive: Primitive, rule: Callable[..., Batched]) -> None:
    """`rule(args, axes, mesh_axes, **params)` gets at least one example, and a mapped argument."""

    def batch(
        axis_data: object, args: Sequence[jax.Array], axes: Axes, **params: object
    ) -> Batched:
        if all(axis is None for axis in axes):
            results = primitive.bind(*args, **params)
            return results, [None] * len(results)
        args = explicit.without_explicit_types(args)
        if mapped_size(args, axes) == 0:
            return one_at_a_time(primitive, args, axes, **params)
        return rule(args, axes, internals.mapped_mesh_axes(axis_data), **params)

    batching.fancy_primitive_batchers[primitive] = batch


def one_at_a_time(
    primitive: Primitive, args: Sequence[jax.Array], axes: Axes, **params: object
) -> Batched:
    """Batches by a loop, which broadcasts nothing that the examples share."""
    stacks = {i: jnp.moveaxis(args[i], axis, 0) for i, axis in enumerate(axes) if axis is not None}

    def run(example: dict[int, jax.Array]) -> object:
        return primitive.bind(*(example.get(i, x) for i, x in enumerate(args)), **params)

    with jax.disable_jit(False):  # A loop in Python could not type an empty result.
        results = lax.map(run, stacks)
    return results, [0] * len(results)


def over_leading_axes(
    primitive: Primitive,
    args: Sequence[jax.Array],
    axes: Axes,
    mesh_axes: MeshAxes,
    layouts: Layouts,
    **params: object,
) -> Batched:
    """Batches a partitioned primitive whose leading axes are independent."""
    layouts = tuple(each.of(each.named(mesh_axes), *each.splits) for each in layouts)
    args = to_front(args, axes, mapped_size(args, axes))
    results = primitive.bind(*args, layouts=layouts, **params)
    return results, [0] * len(results)


def def_leading_axes(primitive: Primitive) -> None:
    def_batching(primitive, functools.partial(over_leading_axes, primitive))


def batch_through(
    function: OnDevice, args: Sequence[jax.Array], axes: Axes, mesh_axes: MeshAxes, layouts: Layouts
) -> Batched:
    """Batches a primitive that `function` restates. The inner rules learn what splits the axis."""
    split = names(layouts[0].named(mesh_axes)) or None
    results = list(jax.vmap(function, tuple(axes), spmd_axis_name=split)(*args))
    return results, [0] * len(results)


def zero_tangent(x: jax.Array) -> ad.Zero:
    return ad.Zero(jax.typeof(x).to_tangent_aval())


def constant_jvp(
    primitive: Primitive, primals: Sequence[jax.Array], _: Sequence[Tangent], **params: object
) -> Derivative:
    """The JVP of a primitive whose results count as constants."""
    results = primitive.bind(*primals, **params)
    return results, list(map(zero_tangent, results))


def jvp_through(
    function: OnDevice, primals: Sequence[jax.Array], tangents: Sequence[Tangent]
) -> Derivative:
    """The JVP of a primitive that `function` restates in others."""
    moving = {i: tangent for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero}

    def run(changed: dict[int, jax.Array]) -> Sequence[jax.Array]:
        return function(*(changed.get(i, x) for i, x in enumerate(primals)))

    results, changes = jax.jvp(run, ({i: primals[i] for i in moving},), (moving,))
    return results, changes


def for_unknowns(args: Sequence[object], gradients: Iterable[jax.Array]) -> list[jax.Array | None]:
    """A transpose rule's answer: the gradients, in the places of its unknown arguments."""
    remaining = iter(gradients)
    return [next(remaining) if ad.is_undefined_primal(x) else None for x in args]
