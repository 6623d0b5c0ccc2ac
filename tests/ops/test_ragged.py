"""ragged_scaled_dot's values, on every kernel that accepts them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import families
import groups
import jaxmma
import layers
import machine
from abstract import abstract
from groups import Problem, awkward_sizes
from jaxmma import ragged_scaled_dot
from jaxmma._src.backends import debug
from jaxmma._src.backends.cuda import sm90
from jaxmma._src.backends.xla import few_rows
from jaxmma._src.core.groups import Groups
from jaxmma._src.core.operand import Operand
from jaxmma._src.core.product import Product, Tolerance
from jaxmma.diagnostics import count_rescues
from problems import HIGHEST, assert_none, case_id


@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("kinds", "dtype", "n"),
    [
        (("fp8_1x128", "fp8_128x128"), "bfloat16", 264),
        (("fp8_1x128", "mxfp4"), "float16", 328),
        (("fp8_128x128", "fp8_1x128"), "float32", 131),
        (("fp8_row", "fp8_tensor"), "float16", 131),
        (("mxfp8", "mxfp6_e2m3"), "bfloat16", 136),
        (("nvfp4", "nvfp4_16x16"), "float32", 136),
        (("bfloat16", "mxfp4"), "bfloat16", 131),
        (("float32", "nvfp4"), "float32", 72),
        (("mxfp4", "bfloat16"), "float32", 72),
        (("bfloat16", "bfloat16"), "float32", 72),
    ],
    ids=case_id,
)
def test_awkward_sizes(kinds, dtype, n):
    Problem.drawn(kinds, (5, 400, n, 301), dtype=dtype).check(awkward_sizes(5, 400))


@pytest.mark.parametrize("kinds", [("mxfp8", "mxfp8"), ("bfloat16", "mxfp4")], ids=case_id)
def test_256_groups_and_a_k_of_2880(kinds):
    sizes = awkward_sizes(256, 300)
    chosen = {name: sizes[name] for name in ("even", "last holds all")}
    Problem.drawn(kinds, (256, 300, 8, 2880)).check(chosen)


@pytest.mark.parametrize("kinds", [("float32", "fp8_1x128"), ("bfloat16", "nvfp4")], ids=case_id)
def test_the_highest_precision(kinds):
    problem = Problem.drawn(kinds, (3, 150, 72, 1000), precision="highest")
    problem.check({"": np.int32([129, 0, 20])})


@pytest.mark.gpu
@pytest.mark.parametrize(
    "kinds",
    [
        ("fp8_1x128", "fp8_128x128"),
        ("fp8_1x128", "fp8_1x128"),
        ("fp8_1x128", "mxfp4"),
        ("mxfp8", "mxfp4"),
        ("bfloat16", "nvfp4"),
    ],
    ids=case_id,
)
def test_every_tiling_over_several_waves(kinds):
    sizes = awkward_sizes(9, 3000)
    chosen = {name: sizes[name] for name in ("even", "1 and 129", "short")}
    Problem.drawn(kinds, (9, 3000, 1304, 640), dtype="bfloat16").check(chosen, every_variant=True)


@pytest.mark.gpu
@pytest.mark.parametrize("family", families.FAMILIES)
@pytest.mark.parametrize("kinds", [("mxfp8", "mxfp8"), ("fp8_1x128", "fp8_128x128")], ids=case_id)
def test_the_families_of_the_contract(kinds, family):
    Problem.drawn(kinds, (3, 400, 136, 2880), family).check({"": np.int32([129, 0, 250])})


@pytest.mark.gpu
@pytest.mark.parametrize("family", families.FAMILIES)
def test_experts_that_are_folded_in_stages_meet_the_contract(family):
    machine.require_kernel("sm90_mx_fold")
    problem = Problem.drawn(("fp8_1x128", "mxfp4"), (3, 400, 136, 2880), family, dtype="bfloat16")
    assert sm90.folds_stages(problem.product)
    sizes = np.int32([129, 0, 250])
    out = problem.run(sizes, "sm90_mx_fold")
    assert_none({"": groups.by_group(out, problem.reference(sizes), problem.bound, sizes)})


@pytest.mark.parametrize("k", [1024, 1026, 2049, 4096])
@pytest.mark.parametrize("mn_major", [False, True])
def test_few_rows_sum_along_k_whole_or_in_pieces(k, mn_major):
    problem, sizes = Problem.drawn(("bfloat16", "bfloat16"), (6, 5, 24, k)), [0, 2, 0, 1, 1, 0]
    experts = Operand(problem.rhs.value.mT, mn_major=mn_major)
    rows, own = Operand(problem.lhs.value[None]), Groups(np.int32(sizes), 5)
    product = Product(rows, experts, Tolerance.LOOSE, np.dtype("float32"), own)
    (out,) = jax.jit(few_rows.sum_along_k)(product)
    assert_none({"": groups.by_group(out, problem.reference(sizes), HIGHEST, sizes)})


@pytest.mark.gpu
@pytest.mark.memcheck
def test_the_guard_rescues_only_the_group_that_needs_it():
    machine.require_kernel("sm90_mx_fold")
    lhs, rhs = families.operands("gaussian", (400, 3 * 128, 1024))
    rhs = rhs.reshape(3, 128, 1024)
    lhs[130:270], rhs[1] = families.operands("opposed", (140, 128, 1024))
    problem, sizes = Problem.rounded(("mxfp8", "mxfp8"), lhs, rhs), np.int32([130, 140, 100])
    with count_rescues() as count:
        out = problem.run(sizes, "sm90_mx_fold")
    assert (count.tiles, count.rescued) == (5, 2)
    assert_none({"": groups.by_group(out, problem.reference(sizes), problem.bound, sizes)})


@pytest.mark.parametrize(
    "kinds", [("mxfp8", "mxfp8"), ("fp8_1x128", "fp8_128x128"), ("bfloat16", "nvfp4")], ids=case_id
)
def test_nan_stays_in_its_row_and_its_expert(kinds):
    lhs, rhs = families.operands("gaussian", (200, 4 * 72, 256))
    rhs, sizes = rhs.reshape(4, 72, 256), np.int32([70, 0, 50, 60])
    lhs[70], lhs[180:], rhs[1], rhs[3] = np.nan, np.nan, np.nan, np.nan
    problem = Problem.rounded(kinds, lhs, rhs)
    for kernel in problem.kernels():
        rows = np.flatnonzero(np.isnan(problem.run(sizes, kernel)).any(1))
        assert rows.tolist() == [70, *range(120, 180)], kernel


@pytest.mark.parametrize("kinds", [("fp8_128x128", "mxfp8"), ("float32", "float32")], ids=case_id)
def test_group_offset(kinds):
    problem, sizes = Problem.drawn(kinds, (2, 200, 24, 128)), np.int32([30, 0, 50, 90, 10])
    lhs, rhs = problem.lhs, problem.rhs
    run = jax.jit(
        lambda i: ragged_scaled_dot(lhs.value, rhs.value, sizes, None, "float32", group_offset=i)
    )
    for offset in (-(2**31), -1, 0, 2, 3, 4, 5, 2**31 - 1):
        expected = np.zeros((200, 24))
        for group, rows in enumerate(groups.spans(sizes, 200)):
            if 0 <= group - offset < 2:
                expected[rows] = lhs.exact[rows] @ rhs.exact[group - offset]
        out = np.asarray(run(np.int32([offset])))
        np.testing.assert_array_equal(out == 0, expected == 0)
        assert np.linalg.norm(out - expected) <= problem.bound * np.linalg.norm(expected)


def test_the_gradients_with_group_offset():
    (x, w, dy), recipe = groups.operands(2, 100, 32, 32), jaxmma.Recipe.named("mxfp8")
    sizes = np.int32([20, 33, 40, 7])

    def layer(x, w):
        return ragged_scaled_dot(x, w, sizes, group_offset=1, recipe=recipe)

    y, dx, dw = jax.jit(lambda *args: layers.pulled_back(layer, *args))(x, w, dy)
    assert not (y[:20].any() or dx[:20].any())
    expected = groups.layer(x[20:], w, dy[20:], sizes[1:3], recipe)
    assert_none(groups.layer_violations((y[20:], dx[20:], dw), expected, sizes[1:3]))


@pytest.mark.parametrize(
    ("sizes", "offset", "error", "message"),
    [
        ([4], 0, ValueError, "or more with group_offset"),
        ([1, 1, 2], None, ValueError, "or more with group_offset"),
        ([1, 1, 2], 1.0, TypeError, "group_offset"),
        ([1, 1, 2], np.int32([0, 1]), ValueError, "expected one integer"),
    ],
)
def test_a_bad_group_offset(sizes, offset, error, message):
    with pytest.raises(error, match=message):
        ragged_scaled_dot(jnp.ones((4, 8)), jnp.ones((2, 8, 3)), sizes, group_offset=offset)


def test_it_agrees_with_lax_and_compiles_once_for_all_sizes(implementation):
    x, w, _ = groups.operands(4, 40, 8, 64)
    q = jaxmma.quantize(w, "mxfp8", axis=1)
    run = jax.jit(lambda s: ragged_scaled_dot(x, q, s, "highest", implementation=implementation))
    for sizes in map(np.int32, ([10, 10, 10, 10], [0, 33, 1, 2])):
        expected = jax.lax.ragged_dot(x, jaxmma.dequantize(q), sizes, "highest")
        np.testing.assert_allclose(run(sizes), expected, atol=2e-4)
    assert run._cache_size() == 1


@pytest.mark.parametrize(
    "sizes",
    [[3, 2], (np.int8(3), 2), np.uint32([3, 2**32 - 1]), np.int64([3, 2**32]), [jnp.int32(3), 2]],
    ids=repr,
)
def test_sizes_of_any_integer_type(sizes):
    out = ragged_scaled_dot(np.ones((5, 1), np.float32), np.float32([[[1]], [[2]]]), sizes)
    assert out.ravel().tolist() == [1, 1, 1, 2, 2]


@pytest.mark.parametrize("shape", [(0, 3, 4, 5), (2, 0, 4, 5), (2, 3, 0, 5), (2, 3, 4, 0)])
def test_empty_operands(shape):
    count, m, n, k = shape
    x, w, sizes = jnp.ones((m, k)), jnp.ones((count, k, n)), np.ones(count, np.int32)
    out, pull_back = jax.vjp(lambda x, w: ragged_scaled_dot(x, w, sizes, recipe="mxfp8"), x, w)
    for got, expected in zip((out, *pull_back(out + 1)), ((m, n), x.shape, w.shape), strict=True):
        np.testing.assert_array_equal(got, np.zeros(expected, np.float32), strict=True)


def test_two_float64_operands_keep_their_precision():
    x = np.full((3, 1), 1 + 2.0**-40)
    with jax.enable_x64():
        w = np.array([np.nan, 1]).reshape(2, 1, 1)
        out = jax.vmap(lambda x: ragged_scaled_dot(x, w, np.array([-1, 2])))(np.stack([x, -x]))
    assert np.ravel(out).tolist() == [x[0, 0], x[0, 0], 0, -x[0, 0], -x[0, 0], 0]


@pytest.mark.parametrize(
    ("lhs", "rhs", "sizes", "error", "message"),
    [
        ((4, 8), (8, 3), [4], ValueError, r"expected \[M, K\] and \[G, K, N\]"),
        ((4, 8), (2, 9, 3), [2, 2], ValueError, r"lhs has shape \(4, 8\) and rhs \(2, 9, 3\)"),
        ((4, 8), (2, 8, 3), [4], ValueError, r"group_sizes has shape \(1,\); expected \(2,\)"),
        ((4, 8), (2, 8, 3), [2.0, 2.0], TypeError, "group_sizes has dtype float64"),
    ],
)
def test_bad_input(lhs, rhs, sizes, error, message):
    with pytest.raises(error, match=message):
        ragged_scaled_dot(np.ones(lhs, np.float32), np.ones(rhs, np.float32), sizes)


def test_blocks_along_the_wrong_axis_warn_and_work():
    x, w, _ = groups.operands(2, 6, 32, 8)
    q = jaxmma.quantize(w, "mxfp8")
    with pytest.warns(jaxmma.SlowPathWarning, match="quantize it with axis=1"):
        out = ragged_scaled_dot(x, q, [2, 4], "highest")
    expected = jax.lax.ragged_dot(x, jaxmma.dequantize(q), np.int32([2, 4]), "highest")
    np.testing.assert_allclose(out, expected, atol=2e-4)


@pytest.mark.parametrize(
    ("gpu", "formats", "count", "m", "kernel"),
    [
        ("H100", ("fp8_1x128", "fp8_128x128"), 8, 16384, "sm90_fp8"),
        ("H100", ("mxfp8", "mxfp8"), 8, 16384, "sm90_mx_fold"),
        ("H100", ("nvfp4", "nvfp4"), 8, 16384, "sm90_bf16"),
        ("H100", (None, None), 8, 16384, "sm90_bf16"),
        ("H100", (None, "mxfp4"), 32, 256, "sm80_weight_only"),
        ("H100", (None, "mxfp4"), 32, 2048, "sm90_stream"),
        ("A100", (None, "mxfp4"), 32, 256, "sm80_weight_only"),
        ("A100", ("mxfp8", "mxfp8"), 8, 2048, "sm80_bf16"),
        ("A100", ("fp8_1x128", "fp8_128x128"), 8, 2048, "sm80_bf16"),
    ],
    ids=case_id,
)
@pytest.mark.filterwarnings("error::jaxmma.SlowPathWarning")
def test_one_grouped_kernel_runs_and_no_loop(pretend_gpu, gpu, formats, count, m, kernel):
    pretend_gpu(gpu)
    operands = abstract((m, 4096), formats[0], 1), abstract((count, 4096, 4096), formats[1], 1)
    lowered = machine.lower_for_cuda(ragged_scaled_dot, *operands, np.ones(count, np.int32))
    order = "_mn_major" * (formats[1] is None)
    assert machine.handlers(lowered) == [f"{kernel}{order}_grouped"]
    assert "while" not in lowered.as_text()


def test_a_pinned_kernel_that_cannot_serve_says_why(pretend_gpu):
    pretend_gpu()
    operands = abstract((64, 128)), abstract((2, 128, 64), "mxfp4", 1), np.ones(2, np.int32)
    with debug.pin_kernel("sm90_fp8"), pytest.raises(ValueError, match="needs FP8 elements"):
        machine.lower_for_cuda(ragged_scaled_dot, *operands)


@pytest.mark.parametrize("shape", ["8, 4096, n", "8, 128 * k, 64"])
def test_export_of_few_rows_for_any_size_of_expert(shape):
    w = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), jnp.bfloat16)
    x = jax.ShapeDtypeStruct((2, w.shape[1]), w.dtype)
    export = jax.export.export(jax.jit(ragged_scaled_dot), platforms=["cuda"])
    assert export(x, w, np.zeros(8, np.int32)).out_avals[0].shape == (2, w.shape[2])


def test_export_for_any_number_of_rows():
    x, w, _ = groups.operands(2, 6, 8, 32)
    run = jax.jit(lambda x, w, sizes: ragged_scaled_dot(x, w, sizes, recipe="mxfp8"))
    any_rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("m, 32"), x.dtype)
    exported = jax.export.export(run)(any_rows, w, np.int32([0, 0]))
    sizes = np.int32([1, 4])
    expected = groups.layer(x, w, np.zeros((6, 8)), sizes, jaxmma.Recipe.named("mxfp8"))[0]
    assert_none({"": groups.by_group(exported.call(x, w, sizes), *expected, sizes)})
