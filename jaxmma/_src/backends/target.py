"""The device that a program is lowered for."""

import dataclasses
import re
from collections.abc import Iterable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AbstractDevice, AbstractMesh

from jaxmma._src.mesh import internals

# For abstract devices, which carry a product name and no compute capability.
_CAPABILITIES = {
    r"V100": 70,
    r"T4": 75,
    r"A100|A800|A30": 80,
    r"A10G?|A40|RTX A\d+|RTX 30\d\d": 86,
    r"L4|L40S?|RTX 40\d\d|Ada": 89,
    r"G?H[12]00|H800|H20": 90,
    r"G?B[12]00": 100,
    r"G?B300": 103,
    r"RTX 50\d\d|RTX PRO": 120,
    r"GB10": 121,
}
_DEFAULT_SMS = 132
_GPU_PLATFORMS = ("gpu", "cuda")

_Device = Any  # jax.Device, which is not a type to mypy.


@dataclasses.dataclass(frozen=True)
class Target:
    """A lowering platform and, for CUDA, the GPU.

    Attributes:
      capability: 90 is compute capability 9.0, and 0 unknown.
      device: A GPU of this kind, if this process can run on one.
      kind: The GPU's product name.
      is_partitioned: Whether XLA splits the program, and would gather a custom call's arguments.
    """

    platform: str
    capability: int = 0
    sms: int = _DEFAULT_SMS
    exporting: bool = False
    device: _Device = dataclasses.field(default=None, compare=False)
    kind: str | None = dataclasses.field(default=None, compare=False)
    is_partitioned: bool = dataclasses.field(default=False, compare=False)

    @property
    def abstract_device(self) -> AbstractDevice | None:
        """In a mesh, it leads a later lowering back to this target."""
        return None if self.kind is None else AbstractDevice(self.kind, self.sms, self.platform)

    def __str__(self) -> str:
        return f"sm_{self.capability}" if self.capability else self.platform


class OtherHardware(str):
    """A reason why a kernel cannot run that no build would change. Reports sum these up."""


def lowering_target(platform: str, ctx: mlir.LoweringRuleContext) -> Target:
    """The target of the program that a lowering rule is adding to."""
    if ctx.module_context.lowering_parameters.for_export:
        return Target(platform, exporting=True)
    types: Sequence[Any] = ctx.avals_in
    meshes = [*internals.enclosing_meshes(ctx), *(x.sharding.mesh for x in types)]
    devices = internals.assigned_devices(ctx) or _default_first(internals.backend_devices(ctx))
    return _find(platform, _abstract_device(meshes), devices)


def default_target(arguments: Any = ()) -> Target:
    """Where a computation on a tree of arrays would run. They may be abstract, or none."""
    leaves = jax.tree.leaves(arguments)
    placed = [device for x in leaves for device in _committed_devices(x)]
    abstract = _abstract_device(jax.typeof(x).sharding.mesh for x in leaves)
    device = abstract or next(iter(placed), None) or jax.config.jax_default_device
    device = device or jax.default_backend()
    platform = device if isinstance(device, str) else device.platform
    found = _find("cuda" if platform in _GPU_PLATFORMS else platform, abstract, placed)
    return found if found.capability else Target(platform)


def named_target(name: str) -> Target:
    """The CPU, or a GPU by its product name. This machine need not have one."""
    if not isinstance(name, str):
        raise TypeError(f"device must be a name such as 'NVIDIA H100', got {name!r}")
    if name.lower() == "cpu":
        return Target("cpu")
    found = _find("cuda", AbstractDevice(name, None, "cuda"), ())
    if not found.capability:
        raise ValueError(
            f"unknown device {name!r}; expected 'cpu', a GPU such as 'NVIDIA H100', or a compute "
            "capability such as 'sm_90'"
        )
    return found


def tell_gpus_apart(primitive: Primitive) -> None:
    """Has JAX lower a primitive anew for each device, if this machine mixes architectures.

    Otherwise one lowering serves every device of a backend. That must stay so wherever it can:
    JAX refuses to lower such a primitive for an `AbstractMesh`, or among two different meshes.
    """
    # Until a backend starts, no array can be on a GPU, and tracing must not start one.
    if internals.backends_have_started() and len(set(map(_capability, _local_gpus()))) > 1:
        internals.require_devices(primitive)


def _abstract_device(meshes: Iterable[AbstractMesh]) -> AbstractDevice | None:
    """That of the current mesh or, failing that, of one of these."""
    devices = (mesh.abstract_device for mesh in (jax.sharding.get_abstract_mesh(), *meshes))
    return next(filter(None, devices), None)


def _committed_devices(x: Any) -> Iterable[_Device]:
    if isinstance(x, jax.core.Tracer) or not getattr(x, "committed", True):
        return ()
    sharding = getattr(x, "sharding", None)
    if sharding is None or isinstance(getattr(sharding, "mesh", None), AbstractMesh):
        return ()
    return sorted(sharding.device_set, key=lambda device: device.id)


def _find(platform: str, abstract: AbstractDevice | None, devices: Sequence[_Device]) -> Target:
    """Describes the first GPU that fits `abstract`: of `devices`, or else of this process."""
    if platform != "cuda":
        return Target(platform)
    local = _local_gpus()
    for gpu in filter(_capability, (*devices, *local)):
        kind = gpu.device_kind
        if abstract is None or abstract.device_kind == kind:
            # It may belong to another process, or to a topology that only compiles.
            alike = [each for each in local if each.device_kind == kind]
            own = gpu if gpu in alike else next(iter(alike), None)
            return Target("cuda", _capability(gpu), gpu.core_count, device=own, kind=kind)
    if abstract is None:
        return Target("cuda")
    kind = abstract.device_kind
    return Target("cuda", _named_capability(kind), abstract.num_cores or _DEFAULT_SMS, kind=kind)


def _local_gpus() -> list[_Device]:
    try:
        return _default_first(jax.local_devices(backend="cuda"))
    except RuntimeError:
        return []


def _default_first(devices: Sequence[_Device]) -> list[_Device]:
    return sorted(devices, key=lambda device: device is not jax.config.jax_default_device)


def _capability(device: _Device) -> int:
    """Zero for anything but an NVIDIA GPU."""
    version = re.fullmatch(r"(\d+)\.(\d)", getattr(device, "compute_capability", ""))
    return int(version[1] + version[2]) if version else 0


def _named_capability(kind: str) -> int:
    """A name that is not in the table can say its capability, as in "NVIDIA sm_130"."""
    for pattern, capability in _CAPABILITIES.items():
        if re.search(rf"\b({pattern})\b", kind, re.IGNORECASE):
            return capability
    stated = re.search(r"\bsm_(\d+)", kind)
    return int(stated[1]) if stated else 0
