"""Runs each kernel once against the XLA path, and the XLA path against NumPy."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxmma._src.backends import conversions, debug, planner
from jaxmma._src.backends.target import OtherHardware, default_target
from jaxmma._src.core.array import QuantizedArray
from jaxmma._src.core.product import Tolerance
from jaxmma._src.ops.dot import explain, scaled_dot
from jaxmma._src.ops.quantize import dequantize, quantize

# A kernel runs the first of these products that it accepts. None is bfloat16.
_PAIRS = (
    ("mxfp8", "mxfp4"),
    ("fp8_1x128", "fp8_128x128"),
    ("nvfp4", "nvfp4"),
    (None, "mxfp4"),
    ("mxfp8", "mxfp8"),
)
_ROWS = (200, 48, 5)
_N, _K = 328, 640
_CONVERSIONS = (("mxfp8", -1), ("mxfp6_e2m3", -2), ("nvfp4", -1), ("fp8_128x128", -2))

_Check = Callable[[], tuple[bool, str]]  # Whether it passed, and what it found.


@dataclasses.dataclass(frozen=True)
class Outcome:
    name: str
    status: Literal["ok", "skipped", "FAILED"]
    detail: str

    def __str__(self) -> str:
        width = max(map(len, ("dequantize", *planner.KERNELS)))
        return f"{self.name:<{width}}  {self.status:<7}  {self.detail}"


def run() -> Iterator[Outcome]:
    """Checks the default device. A kernel that raises fails, and the others still run."""
    target = default_target()
    checks: list[tuple[str, _Check, str | None]] = [
        (planner.XLA, _check_xla, None),
        ("quantize", _check_quantize, conversions.refusal(target)),
        ("dequantize", _check_dequantize, conversions.refusal(target)),
    ]
    checks += [
        (
            name,
            functools.partial(_check_kernel, name),
            planner.target_refusal(target, kernel.unavailable),
        )
        for name, kernel in planner.KERNELS.items()
    ]
    foreign = sum(isinstance(refusal, OtherHardware) for _, _, refusal in checks)
    for name, check, refusal in checks:
        if isinstance(refusal, OtherHardware):
            continue
        if refusal is not None:
            yield Outcome(name, "skipped", refusal)
            continue
        try:
            passed, detail = check()
        except Exception as error:
            passed, detail = False, f"{type(error).__name__}: {error}"
        yield Outcome(name, "ok" if passed else "FAILED", detail)
    if foreign:
        yield Outcome("others", "skipped", f"{foreign} kernels for other hardware")


def _random(rows: int) -> np.ndarray[Any, Any]:
    return np.random.default_rng(rows).standard_normal((rows, _K)).astype(jnp.bfloat16)


@functools.cache
def _quantized(rows: int, format: str, axis: int) -> QuantizedArray:
    return quantize(_random(rows), format, axis, implementation=planner.XLA)


def _values(q: QuantizedArray, implementation: str = planner.XLA) -> np.ndarray[Any, Any]:
    return np.asarray(dequantize(q, implementation=implementation), np.float64)


def _operands(rows: int, lhs: str | None, rhs: str) -> tuple[Any, QuantizedArray]:
    return _random(rows) if lhs is None else _quantized(rows, lhs, -1), _quantized(_N, rhs, -1).mT


def _product(lhs: Any, rhs: Any, implementation: str) -> jax.Array:
    return scaled_dot(lhs, rhs, preferred_element_type=jnp.float32, implementation=implementation)


def _compare(out: Any, expected: Any, what: str) -> tuple[bool, str]:
    error = np.linalg.norm(np.asarray(out) - np.asarray(expected)) / np.linalg.norm(expected)
    return bool(error <= Tolerance.LOOSE.value), f"{what}: relative error {error:.0e}"


def _check_xla() -> tuple[bool, str]:
    lhs, rhs = _operands(_ROWS[0], *_PAIRS[0])
    what = f"{lhs.format} . {rhs.format} against NumPy"
    return _compare(_product(lhs, rhs, planner.XLA), _values(lhs) @ _values(rhs), what)


def _accepts(name: str, lhs: Any, rhs: Any) -> bool:
    try:
        with debug.pin_kernel(name):
            explain(lhs, rhs, preferred_element_type=jnp.float32)
    except ValueError:
        return False
    return True


def _check_kernel(name: str) -> tuple[bool, str]:
    for rows, pair in itertools.product(_ROWS, _PAIRS):
        lhs, rhs = _operands(rows, *pair)
        if _accepts(name, lhs, rhs):
            with debug.pin_kernel(name):
                out = _product(lhs, rhs, "native")
            what = f"{pair[0] or 'bfloat16'} . {pair[1]} against XLA"
            return _compare(out, _product(lhs, rhs, planner.XLA), what)
    return False, "it accepts none of the products that this check knows"


def _check_conversion(native: Callable[[str, int], Any]) -> tuple[bool, str]:
    # Values, not bytes: the sign of an NVFP4 zero is free.
    for format, axis in _CONVERSIONS:
        if count := np.count_nonzero(native(format, axis) != _values(_quantized(_N, format, axis))):
            return False, f"{format} along axis {axis}: {count} values differ from XLA's"
    return True, f"{', '.join(format for format, _ in _CONVERSIONS)}: the same values as XLA"


def _check_quantize() -> tuple[bool, str]:
    return _check_conversion(
        lambda format, axis: _values(quantize(_random(_N), format, axis, implementation="native"))
    )


def _check_dequantize() -> tuple[bool, str]:
    return _check_conversion(lambda format, axis: _values(_quantized(_N, format, axis), "native"))
