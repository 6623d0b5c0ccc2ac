"""Every use of JAX's private interface."""

from typing import Any

import jax
from jax._src import sharding_impls
from jax.interpreters import mlir
from jaxlib import xla_client

HloSharding: Any = xla_client.HloSharding
MANUAL, REPLICATED = xla_client.OpSharding.Type.MANUAL, xla_client.OpSharding.Type.REPLICATED


def device_counts(ctx: mlir.LoweringRuleContext) -> tuple[int, int]:
    """The number of devices in a program, and of those that XLA may split an operation over.

    Only lowering knows: a `jit` with `in_shardings` and no mesh context traces as on one device.
    """
    context = ctx.module_context.axis_context
    if isinstance(context, sharding_impls.ShardingContext):
        return context.num_devices, context.num_devices
    if not isinstance(context, sharding_impls.SPMDAxisContext):
        return 1, 1
    free = context.mesh.size
    for name in context.manual_axes:
        free //= context.mesh.shape[name]
    return context.mesh.size, free


def stand_in_devices(count: int) -> tuple[Any, ...]:
    return (jax.local_devices()[0],) * count


def with_devices(ctx: mlir.LoweringRuleContext, count: int) -> mlir.LoweringRuleContext:
    """A context in which `custom_partitioning` lowers. It wants devices, but only counts them.

    To ask JAX for the real ones would tie every program to its devices, sharded or not.
    """
    context = sharding_impls.ShardingContext(count, stand_in_devices(count))
    result: mlir.LoweringRuleContext
    result = ctx.replace(module_context=ctx.module_context.replace(axis_context=context))
    return result


def to_hlo(x: jax.ShapeDtypeStruct) -> Any:
    return x.sharding._to_xla_hlo_sharding(x.ndim)


def from_hlo(sharding: Any, count: int) -> jax.sharding.Sharding:
    return sharding_impls.GSPMDSharding(stand_in_devices(count), sharding)


def mapped_mesh_axes(axis_data: Any) -> tuple[Any, ...]:
    """The mesh axes that split `vmap`'s axis, even while they are not Explicit."""
    return tuple(axis_data._ema or axis_data.spmd_name or ())
