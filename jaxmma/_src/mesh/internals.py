"""Every use of JAX's private interface.

A release of JAX may move any of it. So names are looked up only when they are needed, and an
attribute that is gone reads as "unknown". That costs the partitioning on Auto axes, compile
time, the choice among unlike GPUs or a copy of some experts, but never a right answer.
"""

import functools
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

_FOR_AUTO_AXES = {
    "ShardingContext": "jax._src.sharding_impls:ShardingContext",
    "GSPMDSharding": "jax._src.sharding_impls:GSPMDSharding",
    "to_hlo": "jax._src.sharding_impls:GSPMDSharding._to_xla_hlo_sharding",
    "iota_tile": "jaxlib.xla_client:HloSharding.iota_tile",
    "REPLICATED": "jaxlib.xla_client:OpSharding.Type.REPLICATED",
}
_FOR_PARTITIONER = {
    "callbacks": "jax._src.custom_partitioning:_sharding_callbacks",
    "partition": "jax._src.custom_partitioning:_custom_partitioning_partition",
    "register": "jaxlib.xla_client:register_custom_call_partitioner",
    "for_each_plugin": "jax._src.xla_bridge:register_plugin_callbacks",
}
_REQUIRING_DEVICES = "jax._src.dispatch:prim_requires_devices_during_lowering"
_BACKENDS_STARTED = "jax._src.xla_bridge:backends_are_initialized"


def _lookup(path: str) -> Any:
    """None if it has moved."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return None


def _private(name: str) -> Any:
    return pkgutil.resolve_name((_FOR_AUTO_AXES | _FOR_PARTITIONER)[name])


def missing_for_auto_axes() -> list[str]:
    """The names that this jax lacks, of those that partitioning on Auto axes needs."""
    return [path for path in _FOR_AUTO_AXES.values() if _lookup(path) is None]


def missing_for_partitioner() -> list[str]:
    """Likewise for a partitioner of jaxmma's own, which only shortens compilation."""
    return [path for path in _FOR_PARTITIONER.values() if _lookup(path) is None]


def register_partitioner(target: str, partition: Callable[..., Any]) -> None:
    """Shardy propagates layouts by a call's rule, so it never calls the two functions for that."""
    register = functools.partial(
        _private("register"), target, lambda sharding, *_: sharding, partition, lambda *_: None
    )
    register()
    _private("for_each_plugin")(register)


def partitioning_callbacks(key: bytes) -> object:
    """JAX's record of the `custom_partitioning` that has this `backend_config`."""
    return _private("callbacks")[key]


def ask_jax_to_partition(*question: Any) -> Any:
    """The module for one device, and the layouts of its arguments and results."""
    return _private("partition")(*question)


class DeviceAxis(NamedTuple):
    size: int
    manual: bool


def _context(ctx: mlir.LoweringRuleContext, attribute: str) -> Any:
    return getattr(getattr(ctx.module_context, "axis_context", None), attribute, None)


def device_axes(ctx: mlir.LoweringRuleContext) -> list[DeviceAxis]:
    """A program's devices, as the mesh of the enclosing `shard_map` or else as one axis.

    Only lowering knows: a `jit` with `in_shardings` and no mesh context traces as on one device.
    """
    mesh, manual = _context(ctx, "mesh"), _context(ctx, "manual_axes")
    if mesh is not None and manual is not None:
        return [DeviceAxis(size, name in manual) for name, size in mesh.shape.items()]
    return [DeviceAxis(_context(ctx, "num_devices") or 1, False)]


def enclosing_meshes(ctx: mlir.LoweringRuleContext) -> list[jax.sharding.AbstractMesh]:
    """That of the enclosing `shard_map`, if there is one."""
    mesh = _context(ctx, "mesh")
    return [] if mesh is None else [mesh.abstract_mesh]


def assigned_devices(ctx: mlir.LoweringRuleContext) -> Sequence[Any]:
    """Those that a program will run on. JAX says only if one of its primitives requires it."""
    return _context(ctx, "device_assignment") or ()


def backend_devices(ctx: mlir.LoweringRuleContext) -> Sequence[Any]:
    """This process's devices on a program's backend, or all of a backend that only compiles."""
    backend = getattr(ctx.module_context, "backend", None)
    return () if backend is None else backend.local_devices() or backend.devices()


def require_devices(primitive: Primitive) -> None:
    """Makes JAX give `assigned_devices` in each program that holds a primitive."""
    if (primitives := _lookup(_REQUIRING_DEVICES)) is not None:
        primitives.add(primitive)


def backends_have_started() -> bool:
    started = _lookup(_BACKENDS_STARTED)
    return started is None or started()


def _stand_in_devices(count: int) -> tuple[Any, ...]:
    return (jax.local_devices()[0],) * count


def with_devices(ctx: mlir.LoweringRuleContext, count: int) -> mlir.LoweringRuleContext:
    """A context in which `custom_partitioning` lowers. It wants devices, but only counts them.

    To ask JAX for the real ones would tie every program to its devices, sharded or not.
    """
    context = _private("ShardingContext")(count, _stand_in_devices(count))
    result: mlir.LoweringRuleContext
    result = ctx.replace(module_context=ctx.module_context.replace(axis_context=context))
    return result


def to_hlo(x: jax.ShapeDtypeStruct) -> Any:
    """The `HloSharding` of an array that `custom_partitioning` passed to its callback."""
    return _private("to_hlo")(x.sharding, x.ndim)


def tiled_sharding(
    tiles: Sequence[int], grid: Sequence[int], order: Sequence[int], count: int
) -> jax.sharding.Sharding:
    """Devices as `arange(count).reshape(grid).transpose(order).reshape(tiles)`.

    Those along the last axis of `tiles` hold replicas.
    """
    tiled = _private("iota_tile")(tiles, grid, order, [_private("REPLICATED")])
    sharding: jax.sharding.Sharding = _private("GSPMDSharding")(_stand_in_devices(count), tiled)
    return sharding


def mapped_mesh_axes(axis_data: Any) -> tuple[Any, ...]:
    """The mesh axes that split `vmap`'s axis, even while they are not Explicit."""
    return tuple(getattr(axis_data, "_ema", None) or getattr(axis_data, "spmd_name", None) or ())


def mapped_axis(x: Any, whole: Any) -> int | None:
    """The axis of `whole` that `vmap` maps, if x is what stands for `whole` inside it."""
    if isinstance(x, jax.core.Tracer) and getattr(x, "val", None) is whole:
        return getattr(x, "batch_dim", None)
    return None


def is_transpose(x: Any) -> bool:
    """Whether x is traced, and was made by moving another axis of an array last, as in `w.mT`."""
    while isinstance(x, jax.core.Tracer) and hasattr(x, "primal"):  # Under a derivative.
        x = x.primal
    equation = getattr(x, "parent", None) if isinstance(x, jax.core.Tracer) else None
    primitive, sources = getattr(equation, "primitive", None), getattr(equation, "in_tracers", ())
    if not sources or primitive not in (lax.transpose_p, lax.convert_element_type_p):
        return False
    order = getattr(equation, "params", {}).get("permutation")
    return is_transpose(sources[0]) != (order is not None and order[-1] != len(order) - 1)
