"""Hopper's streaming kernel: its pre-pass, its exact route and its splits of K."""

import dataclasses
import functools
import itertools
from unittest import mock

import jax
import numpy as np
import pytest

import families
import jaxmma
import machine
import oracle
from jaxmma._src.backends import debug
from jaxmma._src.backends.cuda import stream
from problems import Problem, Side, assert_none, case_id, side, violation

STREAM = "sm90_stream"
FP8_PAIRS = [
    ("fp8_1x128", "fp8_128x128"),
    ("fp8_1x128", "mxfp4"),
    ("mxfp8", "mxfp4"),
    ("fp8_row", "mxfp4"),
    ("fp8_tensor", "fp8_row"),
    ("mxfp8", "fp8_1x128"),
]
BF16_PAIRS = [("bfloat16", "mxfp4"), ("nvfp4", "nvfp4"), ("mxfp8", "mxfp8"), ("fp8_row", "nvfp4")]


@pytest.fixture
def hopper():
    machine.require_kernel(STREAM)


def recipe_of(format, **options):
    return jaxmma.Recipe(activations=format, weights=format, gradients=format, **options)


def serve(x, problem, recipe, variant=None):
    """The problem with `x` in place of its lhs, which the recipe makes of it."""
    with debug.pin_kernel(STREAM, variant):
        return problem.call(x, problem.rhs.value, None, None, recipe=recipe)


def check(problems, variants=(None,)):
    assert_none(
        {
            f"{name} {variant}": problem.violation(problem.run(STREAM, variant))
            for (name, problem), variant in itertools.product(problems.items(), variants)
        }
    )


@pytest.mark.gpu
@pytest.mark.parametrize("first", range(1, 21))
def test_every_token_count(hopper, first):
    counts, kinds = range(first, 261, 20), (FP8_PAIRS + BF16_PAIRS)[first % 10]
    problem = Problem.drawn(kinds, (260, 267, 1184))
    x = families.operands("gaussian", (260, 267, 1184))[0]
    recipe = None if kinds[0] == "bfloat16" else recipe_of(kinds[0])
    x = x.astype(kinds[0]) if recipe is None else x
    results = jax.jit(lambda x: [serve(x[:m], problem, recipe) for m in counts])(x)
    assert_none(
        {
            m: violation(out, side(kinds[0], x[:m]).exact @ problem.rhs.exact.T, problem.bound)
            for m, out in zip(counts, results, strict=True)
        }
    )


@pytest.mark.gpu
@pytest.mark.memcheck
@pytest.mark.parametrize("weights", ["mxfp4", "mxfp6_e2m3"])
@pytest.mark.parametrize("format", [f for f, s in oracle.FORMATS.items() if s.rows in (1, None)])
def test_the_pre_pass_rounds_as_the_quantizer_does(hopper, format, weights):
    """Both calls run the same tiling on the same codes and scales, and so give the same bits."""
    x = families.varied((2, 21, 4301)).astype("float32" if weights == "mxfp4" else "bfloat16")
    x[0, 3], x[1, 4, 128:512], x[1, 9, 700] = 0, 0, np.inf
    w = jaxmma.quantize(families.gaussian((2, 70, 4301)), weights)
    rounding = {"scale_rounding": "floor"} if "mx" in format and weights != "mxfp4" else {}
    axes = (((2,), (2,)), ((0,), (0,)))

    def multiply(x, recipe):
        return jaxmma.scaled_dot(x, w, axes, None, "float32", recipe=recipe)

    with debug.pin_kernel(STREAM, (32, 2)):
        fused = jax.jit(multiply, static_argnums=1).lower(x, recipe_of(format, **rounding))
        expected = multiply(jaxmma.quantize(x, format, **rounding), None)
    assert machine.handlers(fused) == [STREAM]
    assert np.isfinite(expected[0]).all()
    if format in ("fp8_row", "fp8_tensor") and weights != "mxfp4":  # Their scale is rounded in.
        assert_none({format: violation(fused.compile()(x), np.float64(expected), 4e-3)})
    else:
        np.testing.assert_array_equal(fused.compile()(x), expected)


@pytest.mark.gpu
@pytest.mark.memcheck
@pytest.mark.parametrize("format", ["fp8_1x128", "mxfp8", "mxfp4"])
def test_the_pre_pass_quantizes_the_rows_of_groups(hopper, format):
    x, sizes = families.varied((150, 416)).astype("bfloat16"), np.int32([9, 0, 100, 30])
    w = jaxmma.quantize(families.gaussian((4, 416, 70)), "mxfp4", axis=1)
    multiply = functools.partial(jaxmma.ragged_scaled_dot, preferred_element_type="float32")
    with debug.pin_kernel(STREAM, (32, 2)):
        fused = jax.jit(functools.partial(multiply, recipe=recipe_of(format))).lower(x, w, sizes)
        expected = multiply(jaxmma.quantize(x, format), w, sizes)
    assert machine.handlers(fused) == [f"{STREAM}_grouped"]
    np.testing.assert_array_equal(fused.compile()(x, w, sizes), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("kinds", FP8_PAIRS[:3] + BF16_PAIRS[:1], ids=case_id)
def test_every_family(hopper, kinds):
    shape = (70, 139, 2880)
    check({family: Problem.drawn(kinds, shape, family) for family in families.FAMILIES})


def spanning(binades, block, shape):
    """Operands whose blocks span so many binades, in opposite ways, so that every block counts."""
    x, w = families.operands("gaussian", shape)
    exponents = np.linspace(-binades / 2, binades / 2, shape[-1] // block).round().astype(np.int32)
    exponents = np.random.default_rng(0).permutation(exponents).repeat(block)
    return np.ldexp(x, exponents), np.ldexp(w, -exponents)


@pytest.mark.gpu
@pytest.mark.memcheck
@pytest.mark.parametrize("kinds", [*FP8_PAIRS[1:3], FP8_PAIRS[-1], BF16_PAIRS[0]], ids=case_id)
def test_rows_whose_scales_span_many_binades(hopper, kinds):
    shape, block = (70, 139, 2048), 32 if kinds[0] == "mxfp8" and kinds[1] == "mxfp4" else 128
    problems = {n: Problem.rounded(kinds, spanning(n, block, shape)) for n in (9, 11, 13, 40, 100)}
    # One such token and one such row, among usual ones. All are positive, since their few outputs
    # outweigh the rest, and must not cancel.
    x, w = families.operands("positive", shape)
    x[67], w[133] = (abs(each[0]) for each in spanning(40, block, shape))
    problems["one"] = Problem.rounded(kinds, (x, w))
    check(problems, [(16, 1), (128, 3)])


@pytest.mark.gpu
def test_the_fold_is_exact(hopper):
    """Each token picks one element, so the product is the weights."""
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 16, (139, 256), np.uint8)
    scales = rng.integers(100, 141, (139, 8), np.uint8)
    weights = Side.of(oracle.Encoded("mxfp4", codes, scales))
    problem = Problem(side("mxfp8", np.eye(256, dtype=np.float32)), weights)
    with debug.pin_kernel(STREAM):
        out = problem.call(np.eye(256, dtype=np.float32), weights.value, None, None, recipe="mxfp8")
    np.testing.assert_array_equal(out, weights.exact.T)


@pytest.mark.gpu
@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("shape", "variants"),
    [
        ((19, 131, 9001), [(16, 64), (32, 7)]),  # Many CTAs for each tile.
        ((40, 6001, 1100), [(16, 2), (64, 16)]),  # A whole wave first; two tiles in a CTA.
        ((130, 140, 40000), [(128, 1), (64, 2)]),  # Promoted, in a CTA that also hands over.
    ],
    ids=["deep", "wide", "long"],
)
@pytest.mark.parametrize("kinds", [FP8_PAIRS[1], BF16_PAIRS[1]], ids=case_id)
def test_splits_of_k(hopper, kinds, shape, variants):
    problem = Problem.drawn(kinds, shape, "positive")
    check({"": problem}, variants)
    assert len({problem.run(STREAM, variants[-1]).tobytes() for _ in range(5)}) == 1


@pytest.mark.gpu
def test_a_split_hands_over_the_nan_that_marks_its_sums_absent(hopper):
    x = np.ones((2, 2048), "bfloat16")
    x.view(np.uint16)[1, -128:] = 0xFFFF
    with debug.pin_kernel(STREAM, (16, 4)):
        out = jaxmma.scaled_dot(x, jaxmma.quantize(np.ones((2048, 8), "f4"), "mxfp4", axis=0))
    np.testing.assert_array_equal(np.float32(out), [[2048] * 8, [np.nan] * 8])


@pytest.mark.gpu
@pytest.mark.memcheck
@pytest.mark.parametrize("format", ["mxfp8", "nvfp4", "fp8_1x128", "fp8_row", "fp8_tensor"])
def test_pending_activations_beside_weights_that_tma_cannot_read(hopper, format):
    problem = Problem.drawn((format, "fp8_row"), (2, 37, 131, 333))
    x = families.operands("gaussian", (2, 37, 131, 333))[0]
    with mock.patch.object(stream, "_aligned", lambda weights: weights):
        assert_none({format: problem.violation(serve(x, problem, recipe_of(format)))})


@pytest.mark.gpu
@pytest.mark.parametrize("kinds", FP8_PAIRS[:3], ids=case_id)
def test_weights_on_the_left(hopper, kinds):
    problem = Problem.drawn(kinds[::-1], (300, 21, 700))
    check({dtype: dataclasses.replace(problem, dtype=dtype) for dtype in ("float32", "bfloat16")})


def abstract_call(format, tokens, n, k):
    weights = jax.ShapeDtypeStruct((k, n), "bfloat16")
    weights = jax.eval_shape(lambda w: jaxmma.quantize(w, format, axis=0), weights)
    return jax.ShapeDtypeStruct((tokens, k), "bfloat16"), weights


@pytest.mark.parametrize(
    ("format", "recipe", "tokens", "expected"),
    [
        ("fp8_128x128", "fp8", 1, [STREAM]),
        ("fp8_128x128", "fp8", 100, [STREAM]),
        ("fp8_128x128", "fp8", 257, ["quantize", "sm90_fp8"]),
        ("fp8_128x128", "fp8", 4096, ["quantize", "sm90_fp8"]),
        ("mxfp4", "fp8", 16, [STREAM]),
        ("mxfp4", "mxfp8", 300, [STREAM]),
        ("mxfp4", "fp8", 8192, ["quantize", "sm90_mx_fold"]),
        ("nvfp4", "nvfp4", 8, [STREAM]),
    ],
    ids=str,
)
def test_a_recipe_makes_at_most_one_pass_over_x(pretend_gpu, format, recipe, tokens, expected):
    pretend_gpu()
    call = functools.partial(jaxmma.scaled_dot, recipe=recipe)
    program = machine.lower_for_cuda(call, *abstract_call(format, tokens, 5120, 3584))
    assert machine.handlers(program) == expected
    assert "stablehlo.reduce" not in program.as_text()  # Nor does XLA add the splits of K.


@pytest.mark.parametrize("n", [1024, 3584, 4096])
def test_few_rows_fill_the_chip(pretend_gpu, n):
    pretend_gpu()
    width, splits = jaxmma.explain(*abstract_call("mxfp4", 32, n, 14336), recipe="fp8")._variant
    assert n // 128 * (32 // width) * splits >= 96
