"""Answers XLA's partitioner once for all the layers that ask it the same.

XLA calls back for each `custom_partitioning` of a program, and JAX lowers a module each time. That
would be half of an unrolled model's compile time. So jaxmma's calls go to a target of their own,
whose partitioner asks JAX's and keeps the answers.
"""

import dataclasses
import functools
import weakref
from typing import Any

import jax
from jax.extend.mlir import ir, passmanager
from jax.interpreters import mlir

from jaxmma._src.mesh import internals

_JAX_TARGET, _TARGET = "CustomSPMDPartitioning", "PartitionedByJaxmma"
_METADATA, DIGEST = "mhlo.frontend_attributes", "jaxmma_call"


@dataclasses.dataclass
class _Call:
    """JAX finds `callbacks` by `key`, for as long as something holds them."""

    key: bytes
    callbacks: object
    answers: dict[tuple[Any, ...], Any] = dataclasses.field(default_factory=dict)


_CALLS: weakref.WeakValueDictionary[bytes, _Call] = weakref.WeakValueDictionary()


def _partition(
    arg_shapes: Any, arg_shardings: Any, result_shape: Any, result_sharding: Any, name: bytes
) -> Any:
    call, question = _CALLS[name], (*arg_shapes, *arg_shardings, result_sharding)
    if question not in call.answers:
        module, *layouts = internals.ask_jax_to_partition(
            arg_shapes, arg_shardings, result_shape, result_sharding, call.key
        )
        call.answers[question] = _slimmed(module), *layouts
    return call.answers[question]


def _slimmed(bytecode: bytes) -> bytes:
    """XLA converts a module again for each call, and gives its operations the call's location."""
    with mlir.make_ir_context():
        module = ir.Module.parse(bytecode)
        passmanager.PassManager.parse("builtin.module(strip-debuginfo,cse)").run(module.operation)
        return mlir.module_to_bytecode(module)


@functools.cache
def _register() -> None:
    internals.register_partitioner(_TARGET, _partition)


def keep_answers(ctx: mlir.LoweringRuleContext, result: Any, digest: str) -> None:
    """Redirects the `custom_partitioning` that has this result, if this jax allows it.

    Calls with one `digest` must lower alike. It replaces JAX's key, which is an address, where the
    user has asked the persistent cache to ignore that.
    """
    attributes = getattr(result.owner, "attributes", {})
    target = attributes["call_target_name"].value if "call_target_name" in attributes else None
    if target != _JAX_TARGET or internals.missing_for_partitioner():
        return
    _register()
    key = attributes["backend_config"].value
    is_stable = getattr(jax.config, "jax_remove_custom_partitioning_ptr_from_cache_key", False)
    name = digest if is_stable else f"{digest} {key}"
    call = _Call(key.encode(), internals.partitioning_callbacks(key.encode()))
    ctx.module_context.add_keepalive(_CALLS.setdefault(name.encode(), call))
    attributes["call_target_name"] = ir.StringAttr.get(_TARGET)
    attributes["backend_config"] = ir.StringAttr.get(name)
    # The name now has the digest. XLA would copy the metadata to each operation of an answer.
    metadata = {each.name: each.attr for each in attributes[_METADATA] if each.name != DIGEST}
    attributes[_METADATA] = ir.DictAttr.get(metadata)
