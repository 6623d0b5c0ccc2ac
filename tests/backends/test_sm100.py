"""The sm_100 kernels: what they accept and, around a model of the GEMMs, what Hopper can run."""

import dataclasses
import functools
from unittest import mock

import jax
import numpy as np
import pytest

import families
import groups
import machine
import oracle
from ffi_calls import Call, check_corruptions
from jaxmma._src.backends import debug, planner
from jaxmma._src.backends.cuda import availability, sm100
from jaxmma._src.backends.target import default_target
from jaxmma._src.backends.verify import first_use
from jaxmma._src.core.formats import Element, ScaleType
from jaxmma._src.core.operand import Operand
from jaxmma._src.core.product import Product, Tolerance
from problems import TIGHT, Problem, Side, assert_none, case_id, violation

NAME, FP8, BF16, MODEL = "sm100_block_scaled", "sm100_fp8", "sm100_bf16", "sm100_model"
RUNS = {NAME: sm100.run_block_scaled, FP8: sm100.run_fp8, BF16: sm100.run_bfloat16}
BLOCK_FP8, ROW_BLOCKS = ("fp8_1x128", "fp8_128x128"), ("fp8_1x128", "fp8_1x128")


def accepts(problem, name=NAME):
    return problem.kernels(among=[name]) == [name]


@pytest.mark.parametrize(
    ("kinds", "accepted"),
    [
        (("mxfp8", "mxfp8_e5m2"), True),
        (("mxfp6_e2m3", "mxfp4"), True),
        (("nvfp4", "nvfp4_16x16"), True),
        (("scaled:mxfp4", "scaled:mxfp4"), True),
        (("fp8_row", "fp8_tensor"), True),
        (("nvfp4", "mxfp4"), False),
        (("mxfp4", "nvfp4"), False),
        (("fp8_1x128", "fp8_128x128"), False),
        (("bfloat16", "mxfp4"), False),
    ],
    ids=case_id,
)
def test_what_it_accepts(kinds, accepted):
    problem = Problem.drawn(kinds, (8, 8, 128))
    assert accepts(problem) == accepted
    assert not accepts(dataclasses.replace(problem, precision="highest"))


@pytest.mark.parametrize(
    ("kinds", "grouped", "swapped", "rhs_height"),
    [
        (BLOCK_FP8, False, False, 128),
        (("fp8_1x128", "fp8_row"), True, False, 128),
        (BLOCK_FP8[::-1], False, True, 128),
        (BLOCK_FP8[::-1], True, False, 1),
        (ROW_BLOCKS, False, False, 1),
    ],
    ids=case_id,
)
def test_block_fp8_has_column_scales_only_if_it_must(kinds, grouped, swapped, rhs_height):
    shape = (2, 8, 16, 256)
    product = (
        groups.Problem.drawn(kinds, shape).product
        if grouped
        else Problem.drawn(kinds, shape).product()
    )
    # As a kernel sees it: on no mesh.
    product = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), product)
    with mock.patch.object(sm100, "call", wraps=sm100.call) as call:
        out = jax.eval_shape(lambda product: sm100.run_fp8(FP8, product, ()), product)
    seen = call.call_args.args[1]
    assert out.shape == product.shape
    assert seen.shape[1:] == ((16, 8) if swapped else (8, 16))
    assert [operand.block[1] for operand in seen.operands] == [1, rhs_height]


def abstract_mxfp8(batch, rows, k):
    data, scales = (jax.ShapeDtypeStruct((batch, rows, n), np.uint8) for n in (k, k // 32))
    return Operand(data, scales, None, Element.E4M3, ScaleType.E8M0, (1, 1, 32))


@pytest.mark.parametrize(
    ("largest", "too_large"),
    [
        ((65535, 1, 1, 32), (65536, 1, 1, 32)),
        ((1, 1, 65535 * 256, 32), (1, 1, 65535 * 256 + 1, 32)),
        ((1, 2**22 - 128, 1, 65536), (1, 2**22 - 127, 1, 65536)),
    ],
    ids=["batch", "columns", "scales"],
)
def test_it_refuses_what_cutlass_cannot_index(largest, too_large):
    def refusal(batch, m, n, k):
        operands = (abstract_mxfp8(batch, rows, k) for rows in (m, n))
        return planner.KERNELS[NAME].refusal(
            Product(*operands, Tolerance.TIGHT, np.dtype("float32"))
        )

    assert refusal(*largest) is None
    assert refusal(*too_large) is not None


def kernel_for(product):
    return next((name for name in RUNS if not planner.KERNELS[name].refusal(product)), NAME)


@pytest.fixture
def model(monkeypatch):
    """Lets tests pin the handler whose GEMM is a model."""
    if (reason := machine.refusal(availability.hopper)) and machine.refusal(availability.sm100):
        pytest.skip(reason)

    def run(product, variant):
        return RUNS[kernel_for(product)](MODEL, product, variant)

    kernel = dataclasses.replace(
        planner.KERNELS[NAME],
        name=MODEL,
        unavailable=availability.portable,
        run=run,
        refusal=lambda product: planner.KERNELS[kernel_for(product)].refusal(product),
    )
    machine.kernels()  # Its answer is kept, and must not hold the model.
    monkeypatch.setitem(planner.KERNELS, MODEL, kernel)


def prepared(operand, other=None):
    """An operand's copy and its tiled scales."""

    def prepare(lhs, rhs):
        return sm100.call(MODEL, Product(lhs, rhs, Tolerance.TIGHT, np.dtype("float32")))[1:3]

    return map(np.asarray, jax.jit(prepare)(operand, other or operand))


@pytest.mark.gpu
def test_scale_tiles_match_the_reference(model, reference_data):
    vectors = np.load(reference_data / "vectors" / "swizzle.npz")
    sizes = [name.removeprefix("scales_") for name in vectors if name.startswith("scales_")]
    assert sizes
    for size in sizes:
        scales = vectors[f"scales_{size}"].view(np.uint8)
        data = np.zeros((1, scales.shape[0], scales.shape[1] * 32), np.uint8)
        operand = Operand(data, scales[None], None, Element.E4M3, ScaleType.E8M0, (1, 1, 32))
        _, tiled = prepared(operand)
        np.testing.assert_array_equal(
            tiled.ravel(), vectors[f"blocked_{size}"].view(np.uint8), size
        )


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["mxfp4", "mxfp6_e2m3", "mxfp6_e3m2"])
def test_widening_is_exact(model, format):
    element = oracle.FORMATS[format].element
    codes = np.random.default_rng(0).integers(2**element.bits, size=(2, 9, 96), dtype=np.uint8)
    narrow = oracle.Encoded(format, codes, np.full((2, 9, 3), 127, np.uint8))
    wide = oracle.quantize(np.ones((2, 9, 96), np.float32), "mxfp8")
    copy, _ = prepared(*(Operand.stored(x.array(-1)) for x in (narrow, wide)))
    assert np.unique(codes).size == 2**element.bits
    values = copy.view(Element.E4M3.dtype).astype(np.float64)
    np.testing.assert_array_equal(values, narrow.values(np.float64))


def kernels(product):
    """The model, and the real kernel where there is one."""
    return [MODEL, *{kernel_for(product)} & set(machine.kernels())]


def check(problems):
    assert_none(
        {
            f"{kernel} {name}": problem.violation(problem.run(kernel))
            for name, problem in problems.items()
            for kernel in kernels(problem.product())
        }
    )


@pytest.mark.gpu
@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("kinds", "dtype", "shape"),
    [
        (("mxfp8", "mxfp8_e5m2"), "bfloat16", (2, 131, 136, 301)),
        (("mxfp6_e3m2", "mxfp4"), "float32", (2, 131, 133, 301)),
        (("mxfp4", "mxfp4"), "float16", (2, 70, 131, 301)),
        (("nvfp4", "nvfp4_16x16"), "float16", (2, 131, 136, 301)),
        (("nvfp4_16x16", "nvfp4"), "float32", (3, 70, 132, 320)),
        (("fp8_row", "fp8_row"), "bfloat16", (2, 70, 131, 301)),
        (("mxfp4", "fp8_tensor"), "float32", (1, 1, 1)),
        # Two and three pieces of K.
        (("mxfp8", "mxfp6_e2m3"), "bfloat16", (2, 3, 19, 16384 + 33)),
        (("nvfp4", "nvfp4"), "float32", (2, 3, 19, 2 * 16384 + 96)),
        (("nvfp4", "nvfp4"), "float16", (3, 24, 16384 + 48)),
        # Block FP8, which is one piece.
        (BLOCK_FP8, "bfloat16", (3, 131, 264, 301)),
        (BLOCK_FP8, "float32", (3, 131, 16384 + 200)),
        (("fp8_128x128", "fp8_1x128"), "float16", (2, 259, 131, 384)),
        (("fp8_128x128", "fp8_128x128"), "float32", (2, 131, 133, 256)),
        (("fp8_row", "fp8_128x128"), "float32", (2, 70, 131, 301)),
        (("fp8_1x128", "fp8_row"), "bfloat16", (2, 70, 131, 301)),
        (ROW_BLOCKS, "bfloat16", (2, 70, 131, 301)),
        (ROW_BLOCKS, "float32", (131, 72, 640)),
        (("bfloat16", "nvfp4"), "float32", (2, 3, 19, 16384 + 33)),
    ],
    ids=case_id,
)
def test_products(model, kinds, dtype, shape):
    check({"": Problem.drawn(kinds, shape, dtype=dtype)})


@pytest.mark.gpu
@pytest.mark.parametrize("kinds", [("mxfp8", "mxfp4"), ("nvfp4", "nvfp4"), BLOCK_FP8], ids=case_id)
def test_special_values(model, kinds):
    x, w = families.operands("gaussian", (2, 70, 136, 288))
    poisoned = x.copy()
    poisoned[0, 5, 0] = poisoned[1, 0, 287] = np.nan
    check(
        {
            "nan": Problem.rounded(kinds, (poisoned, w)),
            "huge by tiny": Problem.rounded(kinds, (x * 1e33, w * 1e-30)),
            "tiny by huge": Problem.rounded(kinds, (x * 1e-30, w * 1e33)),
        }
    )


@pytest.mark.gpu
@pytest.mark.memcheck
def test_negative_e4m3_scales(model):
    lhs, rhs = (
        oracle.quantize(x, "nvfp4") for x in families.operands("gaussian", (2, 70, 67, 600))
    )
    lhs.scales[0, 3, 1] |= 0x80
    lhs.scales[1, 69, 37] |= 0x80
    rhs.scales[1, 66, ::2] |= 0x80
    check({"": Problem(Side.of(lhs), Side.of(rhs))})


def check_ragged(problem, named_sizes):
    assert_none(
        {
            f"{kernel} {name}": groups.by_group(
                problem.run(sizes, kernel), problem.reference(sizes), problem.bound, sizes
            )
            for name, sizes in named_sizes.items()
            for kernel in kernels(problem.product)
        }
    )


@pytest.mark.gpu
@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("kinds", "dtype", "shape"),
    [
        (("mxfp8", "mxfp8_e5m2"), "bfloat16", (4, 300, 136, 301)),
        (("mxfp4", "mxfp4"), "float32", (40, 400, 67, 160)),
        (("nvfp4_16x16", "nvfp4"), "float16", (4, 300, 131, 301)),
        (("fp8_row", "fp8_row"), "float32", (4, 300, 67, 100)),
        (("mxfp8", "mxfp6_e2m3"), "float32", (4, 300, 9, 16384 + 33)),
        (BLOCK_FP8, "bfloat16", (4, 300, 264, 301)),
        (("fp8_128x128", "fp8_128x128"), "float32", (4, 300, 131, 256)),
        (("fp8_row", "fp8_1x128"), "float16", (4, 300, 67, 301)),
        (("bfloat16", "nvfp4"), "bfloat16", (4, 300, 136, 301)),
        (("mxfp8", "fp8_128x128"), "float32", (4, 300, 9, 16384 + 33)),
    ],
    ids=case_id,
)
def test_groups_of_rows(model, kinds, dtype, shape):
    problem = groups.Problem.drawn(kinds, shape, dtype=dtype)
    check_ragged(problem, groups.awkward_sizes(*shape[:2]))


@pytest.mark.gpu
@pytest.mark.memcheck
def test_negative_e4m3_scales_in_groups_of_rows(model):
    x, w = families.operands("gaussian", (300, 4 * 67, 600))
    lhs, rhs = oracle.quantize(x, "nvfp4"), oracle.quantize(w.reshape(4, 67, 600), "nvfp4")
    lhs.scales[[0, 131, 299], [1, 37, 5]] |= 0x80
    rhs.scales[3, 66, ::2] |= 0x80
    check_ragged(groups.Problem(Side.of(lhs), Side.of(rhs, -2)), groups.awkward_sizes(4, 300))


@pytest.mark.gpu
@pytest.mark.memcheck
@pytest.mark.parametrize(
    "kinds",
    [
        ("mxfp8", "mxfp8_e5m2"),
        ("mxfp4", "mxfp4"),
        ("nvfp4", "nvfp4"),
        BLOCK_FP8,
        BLOCK_FP8[::-1],
        ROW_BLOCKS,
        ("nvfp4", "mxfp8"),
    ],
    ids=case_id,
)
def test_groups_along_k(model, kinds):
    # The long groups go on past one cut of K, and past two. Another ends just at a cut.
    long = np.int32([16000, 0, 35000, 300, 14000, 7])
    cases = [(sizes, 300, 131, 136) for sizes in groups.awkward_sizes(4, 300).values()]
    violations = {}
    for kernel in kernels(groups.weight_gradient(kinds, *cases[0])[0]):
        run = jax.jit(functools.partial(planner.KERNELS[kernel].run, variant=()))
        for case in (*cases, (long, 66000, 9, 19)):
            product, expected = groups.weight_gradient(kinds, *case)
            for group, pair in enumerate(zip(np.asarray(run(product)), expected, strict=True)):
                violations[f"{kernel} {case[0]} {group}"] = violation(*pair, TIGHT)
    assert_none(violations)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_the_model_passes_the_first_use_check(model, monkeypatch):
    monkeypatch.setattr(first_use, "_verdicts", {})
    monkeypatch.setattr(first_use, "TESTED_CAPABILITIES", ())
    target = dataclasses.replace(default_target(), sms=8)
    for product in (
        Problem.drawn(BLOCK_FP8, (72, 72, 256)).product(),
        groups.Problem.drawn(BLOCK_FP8, (2, 72, 72, 256)).product,
        groups.Problem.drawn(("nvfp4", "nvfp4"), (2, 72, 72, 256)).product,
        groups.Problem.drawn(("bfloat16", "mxfp4"), (2, 72, 72, 256)).product,
        groups.weight_gradient(("mxfp8", "mxfp8"), np.int32([5, 9]), 14, 72, 72)[0],
        groups.weight_gradient(ROW_BLOCKS, np.int32([5, 9]), 14, 72, 72)[0],
    ):
        assert first_use.failure(planner.KERNELS[MODEL], product, (), target) is None
    assert [case[0] for case, _ in first_use._verdicts].count(MODEL) == 6


@pytest.mark.gpu
def test_the_handlers_refuse_wrong_buffers(model):
    widened = Problem.drawn(("mxfp8", "mxfp4"), (4, 8, 16, 16384 + 512))  # And in pieces.
    listed = Problem.drawn(BLOCK_FP8, (4, 136, 264, 512))
    decoded = Problem.drawn(("bfloat16", "mxfp4"), (4, 136, 264, 512))
    ragged = groups.Problem.drawn(("mxfp8", "mxfp4"), (4, 136, 264, 512))
    with debug.pin_kernel(MODEL):
        calls = [Call.recorded(each.call, *each.arrays) for each in (widened, listed, decoded)]
        sizes = np.int32([40, 0, 70, 26])
        calls.append(Call.recorded(ragged.call, ragged.lhs.value, ragged.rhs.value, sizes))
    for call in calls:
        check_corruptions(call)
