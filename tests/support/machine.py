"""What this machine can run, and what a lowered program calls."""

import functools
import os
import re

import jax
import pytest

from jaxmma._src.backends import conversions, planner
from jaxmma._src.backends.cuda import availability, dequant_dot
from jaxmma._src.backends.target import default_target


@functools.cache
def refusal(unavailable=availability.portable):
    """Why the portable CUDA kernels, or others, cannot run here, or None."""
    return planner.target_refusal(default_target(), unavailable)


@functools.cache
def native_refusal():
    """Why the default device, a CPU or a GPU, has no native kernels, or None."""
    return conversions.refusal(default_target())


@functools.cache
def missing_kernels():
    """What keeps this machine from running every kernel written for its GPU, or None."""
    return refusal() or availability.missing_build(default_target())


@functools.cache
def kernels():
    """The product kernels under test, "xla" included."""
    names = [name for name, kernel in planner.KERNELS.items() if not refusal(kernel.unavailable)]
    names.append(planner.XLA)
    wanted = wanted_kernels() or names
    if absent := [name for name in wanted if name not in names]:
        reason = refusal(planner.KERNELS[absent[0]].unavailable)
        raise pytest.UsageError(f"JAXMMA_TEST_KERNELS: {absent[0]} cannot run here: {reason}")
    return tuple(name for name in names if name in wanted)


def wanted_kernels():
    """Those that JAXMMA_TEST_KERNELS names."""
    wanted = list(filter(None, os.environ.get("JAXMMA_TEST_KERNELS", "").split(",")))
    known = [*planner.KERNELS, planner.XLA]
    if unknown := [name for name in wanted if name not in known]:
        raise pytest.UsageError(
            f"JAXMMA_TEST_KERNELS: {unknown[0]!r} is no kernel; expected some of {','.join(known)}"
        )
    return wanted


def require_kernel(name):
    if name not in kernels():
        reason = name != planner.XLA and refusal(planner.KERNELS[name].unavailable)
        pytest.skip(reason or f"JAXMMA_TEST_KERNELS leaves out {name}")


def memcheck(*values):
    """A case of a parametrized test that also runs under compute-sanitizer."""
    return pytest.param(*values, marks=pytest.mark.memcheck)


def handlers(lowered):
    """The jaxmma handlers that a lowered program calls, without their prefix."""
    return re.findall(r"custom_call @jaxmma_(\w+)", lowered.as_text())


def compiled(expected, function, *args):
    """A program that calls exactly these handlers."""
    lowered = jax.jit(function).lower(*args)
    assert handlers(lowered) == expected
    return lowered.compile()


def products(lowered):
    """The product kernels of a program for CUDA. One is the dequantizer and XLA's product."""
    called = handlers(lowered)
    if "dequantize" in called and "stablehlo.dot_general" in lowered.as_text():
        return [dequant_dot.SM80_DEQUANT_DOT.name]
    return called


def lower_for(platform, function, *args):
    """Lowers afresh, since JAX's caches do not know which kernels are built."""
    traced = jax.jit(lambda *args: function(*args)).trace(*args)
    return traced.lower(lowering_platforms=(platform,))


lower_for_cuda = functools.partial(lower_for, "cuda")
