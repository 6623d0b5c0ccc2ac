"""The choice of a backend for quantize and dequantize."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxmma._src.backends import planner
from jaxmma._src.backends.cpu import library as cpu_library
from jaxmma._src.backends.cuda import availability
from jaxmma._src.backends.native_quantize import native_dequantize, native_quantize
from jaxmma._src.backends.target import Target
from jaxmma._src.backends.verify import first_use
from jaxmma._src.backends.verify.conversion_cases import (
    Conversion,
    Dequantize,
    Quantize,
    QuantizeHidden,
)
from jaxmma._src.backends.xla.quantize import xla_dequantize, xla_quantize
from jaxmma._src.core.array import QuantizedArray
from jaxmma._src.core.hidden import Hidden
from jaxmma._src.core.operand import Sharing
from jaxmma._src.core.product import QuantizeSpec


def refusal(target: Target) -> str | None:
    """Why no native kernel can quantize or dequantize on a target."""
    on_cpu = target.platform == "cpu"
    return planner.target_refusal(
        target, cpu_library.unavailable if on_cpu else availability.portable
    )


def _is_native(
    operation: str, case: Conversion | None, target: Target, implementation: str | None
) -> bool:
    """`case` stands for the conversion in its first-use check. An empty array has none."""
    if implementation == planner.XLA:
        return False
    reason = refusal(target)
    fix = reason and availability.missing_build(target)
    if reason is None and case is not None:
        reason = first_use.conversion_failure(case, target)
    if reason is not None and implementation == "native":
        raise ValueError(
            f"implementation='native', but the {operation} kernel cannot run: {reason}"
        )
    if fix:
        planner.warn_slow_path(fix)
    return reason is None and case is not None


def for_target(target: Target, specs: Sequence[QuantizeSpec]) -> tuple[QuantizeSpec, ...]:
    """Only Hopper's products gain from shared scales, so no other target's quantizer shares any."""
    if planner.target_refusal(target, availability.hopper) is None:
        return tuple(specs)
    return tuple(dataclasses.replace(spec, sharing=Sharing.NONE) for spec in specs)


def fuses_both_axes(
    target: Target,
    x: jax.Array,
    stochastic: bool,
    specs: Sequence[QuantizeSpec],
    implementation: str | None,
) -> bool:
    """Whether one kernel can quantize a tensor along both of its axes."""
    case = Quantize(_as_checked(specs), x.dtype, stochastic, both_axes=True)
    return target.platform == "cuda" and _is_native("quantize", case, target, implementation)


def fuses_hidden(
    target: Target, hidden: Hidden, specs: Sequence[QuantizeSpec], implementation: str | None
) -> bool:
    """Whether one kernel can compute a hidden layer, or its halves' gradients, and quantize it."""
    case = QuantizeHidden(_as_checked(specs), hidden.activation, hidden.cotangent is not None)
    return target.platform == "cuda" and _is_native("quantize", case, target, implementation)


def _as_checked(specs: Sequence[QuantizeSpec]) -> tuple[QuantizeSpec, ...]:
    return tuple(dataclasses.replace(spec, stacked=1, sharing=Sharing.NONE) for spec in specs)


def run_quantize(
    target: Target,
    x: jax.Array,
    tensor_scale: jax.Array | None,
    seed: jax.Array | None,
    spec: QuantizeSpec,
    implementation: str | None,
) -> list[jax.Array]:
    case = Quantize((spec.rounding_only,), x.dtype, seed is not None, tensor_scale is not None)
    if _is_native("quantize", case if x.size != 0 else None, target, implementation):
        return native_quantize(x, tensor_scale, seed, spec)
    return xla_quantize(x, tensor_scale, seed, spec)


def run_dequantize(
    target: Target, q: QuantizedArray, dtype: np.dtype[Any], implementation: str | None
) -> jax.Array:
    case = Dequantize(QuantizeSpec(q.format, q.axis), dtype)
    if _is_native("dequantize", case if math.prod(q.shape) != 0 else None, target, implementation):
        return native_dequantize(q, dtype)
    return xla_dequantize(q, dtype)
