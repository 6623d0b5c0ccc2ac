"""The table of kernels, and the choice among them that both lowering and `explain` make."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping

from jaxmma._src.backends.cpu import products as cpu_products
from jaxmma._src.backends.cuda import (
    availability,
    dequant_dot,
    fold_layer,
    mxfp8,
    sm80,
    sm80_bf16,
    sm90,
    sm100,
    sm120,
    stream,
    weight_only,
)
from jaxmma._src.backends.debug import Pin, planned_capability
from jaxmma._src.backends.kernel import Kernel, Variant
from jaxmma._src.backends.target import OtherHardware, Target
from jaxmma._src.backends.verify import first_use
from jaxmma._src.backends.xla import few_rows
from jaxmma._src.core import checks
from jaxmma._src.core.product import Product

XLA = "xla"

# Fastest first.
KERNELS: dict[str, Kernel] = {
    kernel.name: kernel
    for kernel in (
        weight_only.SM80_WEIGHT_ONLY,
        stream.SM90_STREAM,
        *sm100.KERNELS,
        sm90.SM90_FP8,
        mxfp8.SM90_MXFP8,
        fold_layer.SM90_MX_FOLD,
        *sm120.KERNELS,
        sm90.SM90_BF16,
        sm90.SM90_DEQUANT_GEMM,
        dequant_dot.SM80_DEQUANT_DOT,
        sm100.SM100_BF16,
        sm80_bf16.SM80_BF16,
        sm80.SM80_DEQUANT_GEMM,
        *cpu_products.KERNELS,
    )
}


class SlowPathWarning(UserWarning):
    """A call works, but misses a fast path for a reason that the caller can fix."""


@dataclasses.dataclass(frozen=True)
class Plan:
    """How a product would run. `str(plan)` says why.

    Attributes:
      kernel: The name of the kernel. Names may change between releases.
    """

    kernel: str
    _variant: Variant = dataclasses.field(default=(), repr=False)
    _reasons: tuple[str, ...] = dataclasses.field(default=(), repr=False)

    def __str__(self) -> str:
        return "\n  ".join(self._reasons)


def warn_slow_path(reason: str, stacklevel: int = 1) -> None:
    warnings.warn(f"jaxmma takes a slow path: {reason}", SlowPathWarning, stacklevel=stacklevel + 1)


def target_refusal(target: Target, unavailable: Callable[[Target], str | None]) -> str | None:
    """Why a kernel with this test of availability cannot run on a target."""
    return "jax.export cannot serialize custom kernels" if target.exporting else unavailable(target)


def _planned(target: Target) -> Target:
    """The GPU whose choices are made: the target itself, outside `debug.plan_for`."""
    capability = target.capability and planned_capability()
    return dataclasses.replace(target, capability=capability) if capability else target


def _refusal(kernel: Kernel, product: Product, target: Target) -> str | None:
    # The portable kernels need no build for a GPU that is only planned for.
    planned = target if kernel.unavailable is availability.portable else _planned(target)
    if refusal := target_refusal(target, kernel.unavailable) or kernel.unavailable(planned):
        return refusal
    if product.groups is not None and not kernel.grouped:
        return "has no grouped variant"
    if max(*product.shape, product.k) > checks.MAX_DIMENSION:
        return "needs each flattened dimension below 2^31"
    return kernel.refusal(product)


def _slower(kernel: Kernel, product: Product, target: Target) -> str | None:
    if kernel.fusion and kernel.fusion.slower and kernel.fuses(product):
        return kernel.fusion.slower(product, target)
    return kernel.slower(product.as_one(), target)


def _variant(kernel: Kernel, product: Product, target: Target) -> Variant:
    if kernel.fusion and kernel.fusion.choose and kernel.fuses(product):
        return kernel.fusion.choose(product, target)
    return kernel.choose(product.as_one(), target)


def choose(product: Product, target: Target, implementation: str | Pin | None) -> Plan:
    """Picks the first kernel that can serve. Raises if `implementation` allows none that can."""
    pin = implementation if isinstance(implementation, Pin) else None
    whole, product = product, product.as_one()
    batch, m, n = product.shape
    problem = (
        f"[{batch}, {m}, {product.k}] {product.lhs.describe()} x "
        f"[{batch}, {n}, {product.k}] {product.rhs.describe()} -> {product.dtype} on {target}"
    )
    portable = f"{XLA}: decodes the operands, and multiplies them with lax.dot_general"
    if implementation in (None, XLA) and few_rows.suits(whole):
        return Plan(XLA, (), (f"{XLA}: {few_rows.SUMMARY}", problem))
    if (pin.kernel if pin else implementation) == XLA:
        return Plan(XLA, (), (portable, problem, "chosen by the caller"))

    planned = _planned(target)
    refusals: dict[str, str] = {}
    for kernel in [KERNELS[pin.kernel]] if pin else KERNELS.values():
        refusal = _refusal(kernel, product, target)
        if refusal := refusal or (None if pin else _slower(kernel, whole, planned)):
            refusals[kernel.name] = refusal
            continue
        variant = pin.variant if pin and pin.variant else _variant(kernel, whole, planned)
        if not pin and (failure := first_use.failure(kernel, whole, variant, target)):
            refusals[kernel.name] = failure
            continue
        tiling = (f"tiling: {variant}",) if variant else ()
        reasons = (f"{kernel.name}: {kernel.summary}", problem, *tiling, *_in_brief(refusals))
        return Plan(kernel.name, variant, reasons)
    if implementation is not None:
        heading = f"implementation={implementation!r}, but no kernel serves {problem}"
        raise ValueError("\n  ".join((heading, *_in_full(refusals))))
    return Plan(XLA, (), (portable, problem, *_in_brief(refusals)))


def _in_full(refusals: Mapping[str, str]) -> list[str]:
    return [f"not {name}: {reason}" for name, reason in refusals.items()]


def _in_brief(refusals: Mapping[str, str]) -> list[str]:
    """The kernels for other hardware share one line."""
    own = {name: why for name, why in refusals.items() if not isinstance(why, OtherHardware)}
    others = len(refusals) - len(own)
    return _in_full(own) + [f"not the kernels for other hardware ({others})"] * bool(others)
