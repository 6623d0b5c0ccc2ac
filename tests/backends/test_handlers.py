"""A handler that gets inconsistent buffers or attributes returns an error.

Each test records a call that jaxmma makes, and repeats it with one thing wrong at a time.
"""

import dataclasses
import functools

import numpy as np
import pytest

import families
import jaxmma
import machine
from ffi_calls import Call, check_corruptions
from jaxmma._src.backends import debug, ffi, planner
from jaxmma._src.core.formats import Element
from jaxmma._src.core.hadamard import Hadamard
from jaxmma._src.core.product import QuantizeSpec
from jaxmma._src.primitives.both_axes import quantize_both_axes
from problems import Problem, side

BATCH = 4  # Half of it is neither empty nor a size that broadcasts.


@pytest.mark.native
@pytest.mark.parametrize("kernel", planner.KERNELS)
def test_products(kernel):
    machine.require_kernel(kernel)
    pairs = [
        ("nvfp4", "nvfp4"),
        ("mxfp8", "mxfp4"),
        ("mxfp8", "mxfp8"),
        ("fp8_1x128", "fp8_row"),
        ("bfloat16", "nvfp4"),
    ]
    problems = (Problem.drawn(kinds, (BATCH, m, 264, 512)) for m in (136, 8) for kinds in pairs)
    problem = next(problem for problem in problems if problem.kernels([kernel]))
    with debug.pin_kernel(kernel):
        call = Call.recorded(problem.call, *problem.arrays)
    check_corruptions(call)


@pytest.mark.parametrize(
    ("role", "encoding", "complaint"),
    [
        ("rhs", {"element": 1, "scale": 0}, "the weights are not"),
        ("rhs", {"block_length": 33}, "the weights are not"),
        ("lhs", {"block_length": 33}, "the activations must"),
    ],
)
def test_cpu_products_in_unknown_formats(on_cpu, role, encoding, complaint):
    """These buffers agree with their attributes, but the kernel would read them otherwise."""
    problem = Problem.drawn(("mxfp8", "mxfp8"), (2, 8, 96))
    call = Call.recorded(problem.call, *problem.arrays)
    wrong = call.attributes[role] | {name: np.int32(value) for name, value in encoding.items()}
    assert (
        complaint in dataclasses.replace(call, attributes=call.attributes | {role: wrong}).error()
    )


@pytest.mark.native
@pytest.mark.parametrize(
    ("format", "element"),
    [("nvfp4", Element.E4M3), ("fp8_row", Element.E2M1), ("mxfp8", np.dtype("float16"))],
    ids=str,
)
def test_quantize_to_an_unknown_format(format, element):
    """Each part of these is known, but no format has them together."""
    quantize = functools.partial(jaxmma.quantize, format=format, implementation="native")
    call, known = Call.recorded(quantize, families.gaussian((8, 64))), jaxmma.Format.named(format)
    attributes = call.attributes | {"format": ffi.encoding(element, known.scale, known.block)}
    assert "format is unknown" in dataclasses.replace(call, attributes=attributes).error()


@pytest.mark.native
@pytest.mark.parametrize(("format", "axis"), [("nvfp4", -1), ("fp8_row", -2)])
def test_quantize(format, axis):
    def quantize(x, key):
        return jaxmma.quantize(x, format, axis, key=key, implementation="native")

    check_corruptions(
        Call.recorded(quantize, families.gaussian((BATCH, 136, 264)), np.uint32([0, 1]))
    )


@pytest.mark.native
@pytest.mark.parametrize(("format", "axis"), [("nvfp4", -1), ("fp8_128x128", -2)])
def test_dequantize(format, axis):
    q = side(format, families.gaussian((BATCH, 136, 264)), axis).value
    check_corruptions(
        Call.recorded(functools.partial(jaxmma.dequantize, implementation="native"), q)
    )


@pytest.mark.gpu
def test_quantize_both_axes():
    format = jaxmma.Format.named("nvfp4")
    specs = QuantizeSpec(format, -1), QuantizeSpec(format, -2, hadamard=Hadamard(16, 4))

    def quantize(x, seeds):
        return quantize_both_axes(x, specs, seeds, "native")

    seeds = np.zeros((2, BATCH, 2), np.uint32)
    check_corruptions(Call.recorded(quantize, families.gaussian((BATCH, 136, 264)), seeds))
