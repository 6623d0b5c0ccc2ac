"""Plain activations times quantized weights, from one token up."""

import dataclasses

import jax
import numpy as np
import pytest

import families
import jaxmma
import machine
import oracle
from abstract import abstract
from jaxmma._src.backends import debug, planner
from problems import LOOSE, Problem, Side, assert_close, assert_none, case_id, side, violation

FEW, MANY = "sm80_weight_only", "sm90_stream"
FORMATS = ("mxfp4", "nvfp4", "mxfp6_e2m3", "mxfp8", "fp8_128x128")
NVFP4_FORMATS = ("nvfp4", "nvfp4_16x16")
FP8_FORMATS = ("fp8_1x128", "fp8_128x128", "fp8_row", "fp8_tensor")


@pytest.mark.parametrize("format", [*oracle.OCP_FORMATS.values(), *NVFP4_FORMATS, *FP8_FORMATS])
def test_both_kernels_accept_the_standard_formats_on_either_side(format):
    for kinds, shape in ((("float16", format), (3, 40, 96)), ((format, "bfloat16"), (40, 3, 96))):
        assert Problem.drawn(kinds, shape).kernels([FEW, MANY]) == [FEW, MANY]


@pytest.mark.gpu
@pytest.mark.parametrize("first", range(1, 14))
def test_every_token_count(first):
    counts = range(first, 131, 13)
    problem = Problem.drawn(("bfloat16", FORMATS[first % len(FORMATS)]), (130, 203, 576))

    def multiply(x, w):
        return [problem.call(x[:m], w, None, None) for m in counts]

    violations = {}
    for kernel in problem.kernels(among={FEW} & set(machine.kernels())):
        with debug.pin_kernel(kernel):
            results = jax.jit(multiply)(*problem.arrays[:2])
        for m, out in zip(counts, results, strict=True):
            violations[f"{kernel} M={m}"] = violation(out, problem.reference[:m], LOOSE)
    assert violations
    assert_none(violations)


@pytest.mark.memcheck
@pytest.mark.parametrize("shape", [(1, 203, 576), (13, 4999, 2880), (70, 75, 11008)], ids=case_id)
@pytest.mark.parametrize("format", ["mxfp4", "nvfp4_16x16", "mxfp6_e3m2", "fp8_128x128"])
def test_model_lengths(format, shape):
    Problem.drawn(("bfloat16", format), shape, dtype="bfloat16").check()


@pytest.mark.parametrize(
    ("kinds", "shape", "precision"),
    [
        (("nvfp4", "float16"), (2, 300, 5, 576), None),
        (("mxfp8_e5m2", "float32"), (139, 40, 200), None),
        (("float32", "mxfp4"), (3, 139, 2880), "highest"),
        (("fp8_1x128", "fp8_128x128"), (7, 300, 2880), None),
        (("fp8_128x128", "fp8_row"), (300, 7, 576), "highest"),
        (("nvfp4", "nvfp4"), (3, 20, 139, 100), None),
    ],
    ids=case_id,
)
def test_other_activations(kinds, shape, precision):
    Problem.drawn(kinds, shape, precision=precision).check()


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [8, 16])
def test_rows_for_several_waves_of_blocks(tokens):
    Problem.drawn(("bfloat16", "mxfp4"), (tokens, 31003, 1344)).check()


@pytest.mark.parametrize("format", ["mxfp4", "mxfp6_e2m3", "mxfp8", "mxfp8_e5m2"])
def test_every_scale_byte(format):
    """Row i of the weights has scale byte i, and elements 1 or -1 so that none overflows."""
    rng, spec = np.random.default_rng(0), oracle.SPECS[format]
    elements = rng.choice([-1.0, 1.0, 1.0], (255, 256))
    codes = elements.astype(spec.element.dtype).view(np.uint8)
    scales = np.repeat(np.arange(255, dtype=np.uint8)[:, None], 8, axis=1)
    exact = elements * 2.0 ** (scales[:, :1].astype(float) - 127)
    weights = Side(jaxmma.QuantizedArray.from_codes(codes, scales, format), exact, spec.scale)

    # Each half of the bytes is checked with activations that keep its products in range.
    violations = {}
    for power, columns in ((30, slice(0, 192)), (-30, slice(64, 255))):
        x = side("bfloat16", np.abs(families.gaussian((5, 256))) * np.float32(2.0**power))
        problem = Problem(x, weights)
        for kernel in problem.kernels():
            # XLA's product may flush the weights under byte 0, which are float32 subnormals.
            start = max(columns.start, kernel in (planner.XLA, "cpu_dequant_gemm"))
            kept = slice(start, columns.stop)
            ratio = problem.run(kernel)[:, kept] / problem.reference[:, kept]
            violations[f"{kernel} 2^{power}"] = violation(ratio, np.ones_like(ratio), 1e-4)
    assert_none(violations)


def test_tensor_scales_from_tiny_to_huge():
    encoded = oracle.quantize(families.gaussian((139, 576)), "nvfp4")
    x = side("bfloat16", families.gaussian((9, 576), 1))
    violations = {}
    for exponent in range(-20, 21, 10):
        scaled = dataclasses.replace(encoded, tensor_scale=np.float32(10.0**exponent))
        problem = Problem(x, Side.of(scaled))
        for kernel in problem.kernels():
            violations[f"{kernel} 1e{exponent}"] = problem.violation(problem.run(kernel))
    assert_none(violations)


def test_stacked_weights_under_scan():
    problem = Problem.drawn(("bfloat16", "nvfp4"), (3, 8, 136, 576))

    def step(_, layer):
        return None, jaxmma.scaled_dot(*layer, preferred_element_type="float32")

    _, out = jax.lax.scan(step, None, (problem.lhs.value, problem.rhs.value.mT))
    assert_close(out, problem.reference, LOOSE)


@pytest.mark.parametrize(
    ("gpu", "activations", "tokens", "expected"),
    [
        ("H100", "bfloat16", 1, [FEW]),
        ("H100", "bfloat16", 64, [MANY]),
        ("H100", "bfloat16", 16384, ["sm90_bf16"]),
        ("H100", "mxfp8", 4, [MANY]),
        ("H100", "mxfp8", 100, [MANY]),
        ("A100", "mxfp8", 4, ["dequantize", FEW]),
        ("A100", "bfloat16", 48, [FEW]),
        ("RTX 5090", "bfloat16", 8, [FEW]),
        ("A100", "bfloat16", 512, ["sm80_dequant_dot"]),
    ],
    ids=str,
)
def test_the_planner_chooses_by_shape_and_device(pretend_gpu, gpu, activations, tokens, expected):
    pretend_gpu(gpu, ("80", "90a", "120"))
    x, w = abstract((tokens, 2880), activations, 1), abstract((2880, 5760), "mxfp4")
    for operands in ((x, w), (w.mT, abstract((2880, tokens), activations))):
        program = machine.lower_for_cuda(jaxmma.scaled_dot, *operands)
        assert machine.products(program) == expected
        assert jaxmma.explain(*operands).kernel == expected[-1]
        assert ("5760x2880x" in program.as_text()) == (expected[-1] not in (FEW, MANY))


@pytest.mark.parametrize("tokens", [4, 64])
def test_few_rows_split_a_long_k(pretend_gpu, tokens):
    pretend_gpu()
    x, w = abstract((tokens, 32768)), abstract((32768, 256), "mxfp4")
    *_, splits = jaxmma.explain(x, w)._variant
    assert splits >= 4
