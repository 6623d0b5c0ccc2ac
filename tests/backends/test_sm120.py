"""The GEMM for sm_120, sm_121 and sm_89. A build with JAXMMA_SM120_MODEL runs it on Hopper."""

import dataclasses
import itertools
from unittest import mock

import jax
import numpy as np
import pytest

import families
import groups
import jaxmma
import layers
import machine
import oracle
from abstract import lowered, operands, warns_if_slow
from jaxmma._src.backends import debug, ffi, planner
from jaxmma._src.backends.cuda import library, sm120
from jaxmma._src.backends.target import default_target
from jaxmma._src.core.operand import Operand
from problems import Problem, Side, assert_none, case_id

MX, FP4, FP8, SM89 = "sm120_mx", "sm120_fp4", "sm120_fp8", "sm89_fp8"
NAMES = [kernel.name for kernel in sm120.KERNELS]
MX_FORMATS = ("mxfp8", "mxfp8_e5m2", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp4")
BUILD = ("80", "89", "90a", "120")
WRONG_LANE = "jaxmma_sm120_mx_wrong_lane"
# Each layout of elements, and of scales.
CASES = [
    (MX, ("mxfp8", "mxfp6_e3m2")),
    (MX, ("mxfp6_e2m3", "mxfp4")),
    (FP4, ("mxfp4", "mxfp4")),
    (FP4, ("nvfp4", "nvfp4_16x16")),
    (FP8, ("fp8_1x128", "fp8_128x128")),
    (SM89, ("fp8_row", "fp8_1x128")),
]


@pytest.mark.filterwarnings("error::jaxmma.SlowPathWarning")
@pytest.mark.parametrize(
    ("gpu", "kinds", "precision", "kernel"),
    [
        ("GeForce RTX 5090", ("mxfp8", "mxfp8_e5m2"), None, MX),
        ("GeForce RTX 5090", ("mxfp6_e2m3", "mxfp4"), None, MX),
        ("GeForce RTX 5090", ("mxfp4", "mxfp4"), None, FP4),
        ("GeForce RTX 5090", ("nvfp4", "nvfp4_16x16"), None, FP4),
        ("GeForce RTX 5090", ("fp8_1x128", "fp8_128x128"), None, FP8),
        ("GeForce RTX 5090", ("mxfp8", "mxfp8"), "highest", "sm80_bf16"),
        ("GeForce RTX 5090", ("nvfp4", "mxfp4"), None, "sm80_dequant_dot"),
        ("GeForce RTX 5090", ("bfloat16", "nvfp4"), None, "sm80_dequant_dot"),
        ("GB10", ("nvfp4", "nvfp4"), None, FP4),
        ("L4", ("fp8_1x128", "fp8_128x128"), None, SM89),
        ("L4", ("fp8_row", "fp8_tensor"), None, SM89),
        ("L4", ("fp8_row", "fp8_tensor"), "highest", "sm80_bf16"),
        ("L4", ("mxfp8", "mxfp8"), None, "sm80_dequant_dot"),
    ],
    ids=case_id,
)
def test_routes(pretend_gpu, gpu, kinds, precision, kernel):
    pretend_gpu(gpu, BUILD)
    with warns_if_slow(gpu, kernel):
        program = lowered(kinds, precision=precision)
    assert machine.products(program) == [kernel]
    assert jaxmma.explain(*operands(kinds), precision=precision).kernel == kernel
    assert "stablehlo.pad" not in program.as_text(), "aligned operands are read in place"


@pytest.mark.parametrize(
    ("gpu", "architectures", "reason"),
    [
        ("GeForce RTX 5090", ("80",), "not sm120_fp8: .*JAXMMA_CUDA_ARCHS=120"),
        ("GeForce RTX 5090", ("121",), "not sm120_fp8: .*JAXMMA_CUDA_ARCHS=120"),
        ("L4", ("80", "120"), "not sm89_fp8: .*JAXMMA_CUDA_ARCHS=89"),
        ("H100", BUILD, "not sm120_fp8: needs an sm_120 or sm_121 GPU, not sm_90"),
        ("B200", BUILD, "not sm120_fp8: needs an sm_120 or sm_121 GPU, not sm_100"),
    ],
    ids=case_id,
)
def test_a_kernel_needs_its_gpu_and_its_build(pretend_gpu, gpu, architectures, reason):
    pretend_gpu(gpu, architectures)
    kernel = SM89 if gpu == "L4" else FP8
    with debug.pin_kernel(kernel), pytest.raises(ValueError, match=reason):
        jaxmma.explain(*operands(("fp8_row", "fp8_row")))


def test_sm_121_needs_the_family_target(pretend_gpu, monkeypatch):
    pretend_gpu("GB10")
    monkeypatch.setattr(library, "LIBRARY", library.Library(BUILD, has_families=False))
    with pytest.warns(jaxmma.SlowPathWarning, match=r"nvcc 12\.9"):
        assert machine.products(lowered(("nvfp4", "nvfp4"))) == ["sm80_dequant_dot"]


def test_the_model_runs_only_when_pinned(pretend_gpu, monkeypatch):
    pretend_gpu("H100", ("90a",))
    build = dataclasses.replace(library.LIBRARY, handlers=(WRONG_LANE,))
    monkeypatch.setattr(library, "LIBRARY", build)
    assert machine.handlers(lowered(("nvfp4", "nvfp4"))) == ["sm90_bf16"]
    for kernel, kinds in CASES:
        with debug.pin_kernel(kernel):
            assert machine.handlers(lowered(kinds)) == [kernel]


def test_which_kernels_accept_what():
    """The common suite runs on whichever kernels accept a product, so this keeps it from idling."""
    expected = {kinds: [MX] for kinds in itertools.product(MX_FORMATS, repeat=2)}
    expected |= {
        ("mxfp4", "mxfp4"): [FP4, MX],
        ("nvfp4_16x16", "nvfp4"): [FP4],
        ("fp8_128x128", "fp8_tensor"): [FP8, SM89],
        ("scaled:e5m2_1x128", "scaled:e5m2_row"): [FP8, SM89],
        ("mxfp4", "nvfp4"): [],
        ("mxfp8", "fp8_1x128"): [],
        ("bfloat16", "mxfp8"): [],
    }
    assert {
        kinds: Problem.drawn(kinds, (2, 3, 256)).kernels(NAMES) for kinds in expected
    } == expected


def uneven_values(shape):
    """Neighbouring rows and blocks have different scales."""
    *batch, rows, k = shape
    exponents = np.random.default_rng(rows).integers(-3, 4, (*batch, rows, k // 16 + 1))
    sizes = np.exp2(exponents, dtype=np.float32).repeat(16, -1)[..., :k]
    return families.gaussian(shape, rows) * sizes


def uneven(kinds, shape):
    *batch, m, n, k = shape
    return Problem.rounded(kinds, [uneven_values((*batch, rows, k)) for rows in (m, n)])


def check(kernel, problems):
    machine.require_kernel(kernel)
    assert_none({name: p.violation(p.run(kernel)) for name, p in problems.items()})


@pytest.mark.gpu
@pytest.mark.memcheck
@pytest.mark.parametrize("lhs", MX_FORMATS)
def test_every_mx_pair(lhs):
    check(MX, {rhs: uneven((lhs, rhs), (131, 136, 544)) for rhs in MX_FORMATS})


@pytest.mark.gpu
@pytest.mark.memcheck
@pytest.mark.parametrize(("kernel", "kinds"), CASES, ids=case_id)
def test_edges(kernel, kinds):
    """Longer than any ring of stages, with a last step that ends inside a block."""
    check(kernel, {"": uneven(kinds, (2, 67, 131, 781))})


@pytest.mark.gpu
@pytest.mark.parametrize(("kernel", "kinds"), CASES, ids=case_id)
def test_bands_of_tiles_and_promotion(kernel, kinds):
    shapes = [(13 * 128 + 5, 264, 144), (65, 72, 4096 + 160)]
    check(kernel, {shape: uneven(kinds, shape) for shape in shapes})


@pytest.mark.gpu
@pytest.mark.memcheck
@pytest.mark.parametrize(("kernel", "kinds"), CASES, ids=case_id)
def test_groups_of_rows(monkeypatch, kernel, kinds):
    """M tiles start at any row, and must take the scales from there on."""
    machine.require_kernel(kernel)
    monkeypatch.setattr(groups.Problem, "kernels", lambda self: [kernel])
    lhs, rhs = uneven_values((400, 781)), uneven_values((5, 136, 781))
    groups.Problem.rounded(kinds, lhs, rhs).check(groups.awkward_sizes(5, 400))


@pytest.mark.gpu
@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("kernel", "name"),
    [(MX, "mxfp6"), (FP4, "mxfp4"), (FP4, "nvfp4"), (FP8, "fp8"), (SM89, "fp8_row")],
)
def test_all_three_products_of_experts(monkeypatch, kernel, name):
    """The groups divide K in the weight gradient, which no pin reaches."""
    machine.require_kernel(kernel)
    chosen = dataclasses.replace(planner.KERNELS[kernel], slower=lambda product, target: None)
    monkeypatch.setattr(planner, "KERNELS", {kernel: chosen})
    recipe = dataclasses.replace(jaxmma.Recipe.named(name), stochastic_gradients=False)

    def train(x, w, dy, sizes):
        def layer(x, w):
            return jaxmma.ragged_scaled_dot(x, w, sizes, recipe=recipe)

        return layers.pulled_back(layer, x, w, dy)

    arrays, named_sizes = groups.operands(4, 700, 136, 160), groups.awkward_sizes(4, 700)
    program = jax.jit(train).lower(*arrays, named_sizes["even"])
    assert machine.handlers(program).count(f"{kernel}_grouped") == 3
    run, violations = program.compile(), {}
    for case, sizes in named_sizes.items():
        expected = groups.layer(*arrays, sizes, recipe)
        found = groups.layer_violations(run(*arrays, sizes), expected, sizes)
        violations |= {f"{case}, {what}": text for what, text in found.items()}
    assert_none(violations)


@pytest.mark.gpu
@pytest.mark.memcheck
def test_negative_e4m3_scales():
    """The instruction's scales are unsigned. Most steps here have no negative one."""
    sides = []
    for x in families.operands("gaussian", (131, 72, 784)):
        encoded = oracle.quantize(x, "nvfp4")
        rng = np.random.default_rng(len(x))
        for columns in (slice(0, 8), slice(41, None)):
            scales = encoded.scales[:, columns]
            scales |= rng.choice(np.uint8([0, 0x80]), scales.shape)
        encoded.scales[5, 20] = 0xFF
        sides.append(Side.of(encoded))
    check(FP4, {"": Problem(*sides)})


@pytest.mark.gpu
@pytest.mark.parametrize(("kernel", "kinds"), [CASES[3], CASES[5]], ids=case_id)
def test_handlers_read_rows_at_any_alignment(kernel, kinds):
    with mock.patch.object(Operand, "padded", lambda operand, multiple: operand):
        check(kernel, {"": uneven(kinds, (2, 37, 131, 333))})
        sizes, ragged = np.int32([130, 0, 9]), groups.Problem.drawn(kinds, (3, 150, 72, 333))
        out = ragged.run(sizes, kernel)
    assert_none({"": groups.by_group(out, ragged.reference(sizes), ragged.bound, sizes)})


@pytest.mark.gpu
@pytest.mark.parametrize(("kernel", "kinds"), CASES[:5], ids=case_id)
def test_a_wrong_scale_lane_fails(kernel, kinds):
    if WRONG_LANE not in library.LIBRARY.handlers or default_target().capability != 90:
        pytest.skip("needs Hopper, and a build with JAXMMA_SM120_MODEL=1")

    def call_wrong(name, *args, call=ffi.call_product):
        return call(f"{name}_wrong_lane", *args)

    problem = uneven(kinds, (72, 136, 384))
    check(kernel, {"": problem})
    with mock.patch.object(ffi, "call_product", call_wrong), debug.pin_kernel(kernel):
        program = jax.jit(problem.call).lower(*problem.arrays)
    assert machine.handlers(program) == [f"{kernel}_wrong_lane"]
    out = program.compile()(*problem.arrays)
    assert np.isfinite(out).all()
    assert "whole" in str(problem.violation(out))
