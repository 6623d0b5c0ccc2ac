"""ragged_scaled_dot's derivatives and transformations: each group is a dense layer of its own."""

import dataclasses
import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import groups
import jaxmma
import layers
import machine
from abstract import abstract
from groups import awkward_sizes
from jaxmma import Recipe, ragged_scaled_dot
from jaxmma.diagnostics import count_rescues
from problems import HIGHEST, LOOSE, assert_close, assert_none, side

PLAIN = Recipe(None, None, None)
RECIPES = {name: Recipe.named(name) for name in ("mxfp8", "mxfp6", "fp8")} | {
    name: dataclasses.replace(Recipe.named(name), stochastic_gradients=False)
    for name in ("nvfp4", "mxfp4")
}
RECIPES["whole axes"] = Recipe("fp8_row", "fp8_row", "fp8_tensor")
RECIPES["squares"] = Recipe("fp8_128x128", "mxfp4", "nvfp4_16x16", scale_rounding="floor")
RECIPES["weights only"] = Recipe(None, "mxfp4", None)
RECIPES["none"] = None


@functools.partial(jax.jit, static_argnames=("recipe", "precision"))
def train(x, w, dy, sizes, recipe, precision=None, key=None):
    options = {"precision": precision, "recipe": recipe, "key": key}
    return layers.pulled_back(lambda x, w: ragged_scaled_dot(x, w, sizes, **options), x, w, dy)


def check(operands, named_sizes, recipe):
    violations = {}
    for name, sizes in named_sizes.items():
        expected = groups.layer(*operands, sizes, recipe or PLAIN)
        found = groups.layer_violations(train(*operands, sizes, recipe), expected, sizes)
        violations |= {f"{name}, {what}": text for what, text in found.items()}
    assert_none(violations)


@pytest.mark.memcheck
@pytest.mark.parametrize("name", RECIPES)
def test_awkward_sizes(name):
    check(groups.operands(4, 300, 40, 50), awkward_sizes(4, 300), RECIPES[name])


@pytest.mark.parametrize(
    "name", ["mxfp8", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("fp8", "nvfp4"))]
)
@pytest.mark.parametrize(
    "shape",
    [(256, 700, 24, 40), *(pytest.param((4, 700, 264, 2880), marks=pytest.mark.gpu, id="2880"),)],
)
def test_many_groups_and_a_long_k(name, shape):
    sizes = awkward_sizes(*shape[:2])
    check(groups.operands(*shape), {n: sizes[n] for n in ("even", "1 and 129")}, RECIPES[name])


@pytest.mark.parametrize("name", ["mxfp8", "fp8", "nvfp4", "whole axes", "squares"])
def test_no_scale_is_shared_by_two_groups(name):
    """A huge group and a NaN one lie on either side of a small one, and NaN follows the last."""
    x, w, dy = groups.operands(4, 300, 40, 50)
    sizes = np.int32([5, 20, 3, 130])
    clean = jax.device_get(train(x, w, dy, sizes, RECIPES[name]))
    for tensor in (x, dy):
        tensor[:5] *= 2.0**30
        tensor[25:28] = tensor[158:] = np.nan
    y, dx, dw = jax.device_get(train(x, w, dy, sizes, RECIPES[name]))
    rows = np.r_[5:25, 28:300]
    np.testing.assert_array_equal(y[rows], clean[0][rows])
    np.testing.assert_array_equal(dx[rows], clean[1][rows])
    np.testing.assert_array_equal(dw[[1, 3]], clean[2][[1, 3]])
    assert np.isnan(dw[2]).all()


@pytest.mark.parametrize("mapped", [False, True])
def test_rows_of_no_group_change_no_noise(mapped):
    (x, w, dy), sizes = groups.operands(2, 40, 16, 16), np.int32([7, 14])
    recipe = Recipe(None, None, "nvfp4", stochastic_gradients=True) if mapped else "nvfp4"

    @jax.jit
    def gradients(x, dy):
        def layer(x, w):
            return ragged_scaled_dot(x, w, sizes, recipe=recipe)

        if mapped:
            layer, x, dy = jax.vmap(layer, (0, None)), jnp.stack([x, x]), jnp.stack([dy, dy])
        return layers.pulled_back(layer, x, w, dy)[1:]

    def changed(rows):
        return [np.where(rows[:, None], 3 * a + 1, a) for a in (x, dy)]

    row = np.arange(40)
    jax.tree.map(np.testing.assert_array_equal, gradients(*changed(row >= 21)), gradients(x, dy))
    # The input's gradient depends on x through the seed alone.
    assert np.any(gradients(changed(row < 21)[0], dy)[0] != gradients(x, dy)[0])


@pytest.mark.gpu
@pytest.mark.memcheck
def test_the_guard_watches_the_weight_gradient():
    machine.require_kernel("sm90_mx_fold")
    x, w, dy = groups.operands(3, 1400, 128, 128)
    sizes, exponents = np.int32([100, 800, 500]), np.arange(-12, 13).repeat(32)[:, None]
    x[100:900], dy[100:900] = np.ldexp(x[100:900], exponents), np.ldexp(dy[100:900], -exponents)
    recipe = dataclasses.replace(RECIPES["mxfp8"], scale_rounding="floor")  # Which folds.
    with count_rescues() as count:
        dw = train(x, w, dy, sizes, recipe)[2]
    assert count.rescued >= 1
    assert_close(dw, *groups.layer(x, w, dy, sizes, recipe)[2])


def test_the_weights_may_be_the_grouped_rows():
    recipe = dataclasses.replace(RECIPES["nvfp4"], weight_side="lhs")
    (x, w, dy), sizes = groups.operands(2, 30, 24, 40), np.int32([11, 19])
    y, dx, dw = train(x, w, dy, sizes, recipe)
    for group, rows in enumerate(groups.spans(sizes, 30)):
        expected = layers.products(w[group].T, x[rows].T, dy[rows].T, recipe)
        layers.check((y[rows].T, dw[group].T, dx[rows].T), expected)


def test_stochastic_gradients_follow_the_key_and_are_unbiased():
    recipe = Recipe(None, None, "mxfp4", stochastic_gradients=True)
    (x, w, dy), sizes = groups.operands(2, 60, 32, 16), np.int32([21, 39])
    keys = jax.random.split(jax.random.key(0), 200)
    draws = [jax.device_get(train(x, w, dy, sizes, recipe, key=key)) for key in keys]
    again = train(x, w, dy, sizes, recipe, key=keys[0])
    for index, (exact, _) in list(enumerate(groups.layer(x, w, dy, sizes, PLAIN)))[1:]:
        np.testing.assert_array_equal(again[index], draws[0][index])
        one, mean = draws[0][index], np.mean([draw[index] for draw in draws], 0)
        assert np.linalg.norm(mean - exact) < np.linalg.norm(one - exact) / 8


@pytest.mark.parametrize("recipe", [None, Recipe(None, None, "mxfp8")], ids=["alone", "recipe"])
@pytest.mark.parametrize("constant", [0, 1], ids=["lhs", "rhs"])
def test_gradients_flow_past_a_quantized_operand(constant, recipe):
    (x, w, dy), sizes = groups.operands(3, 50, 24, 40), np.int32([33, 0, 10])
    fixed = side("nvfp4", (x, w)[constant], -1 - constant)

    def layer(plain):
        pair = (plain, fixed.value) if constant else (fixed.value, plain)
        return ragged_scaled_dot(*pair, sizes, recipe=recipe)

    (gradient,) = jax.jit(lambda plain: jax.vjp(layer, plain)[1](dy))((w, x)[constant])
    exact = (x, fixed.exact) if constant else (fixed.exact, w)
    expected, _ = groups.layer(*exact, dy, sizes, recipe or PLAIN)[2 - constant]
    assert_close(gradient, expected, LOOSE)


def test_second_derivatives_of_plain_operands():
    (x, w, _), sizes = groups.operands(2, 9, 4, 5), np.int32([3, 5])

    def curvature(product):
        gradients = jax.grad(lambda *xw: jnp.sum(product(*xw, sizes, "highest") ** 2), (0, 1))
        squares = jax.grad(lambda *xw: sum(jnp.sum(g**2) for g in gradients(*xw)), (0, 1))
        return jax.jit(squares)(x, w)

    def masked(x, w, sizes, precision):
        owner = jax.nn.one_hot(np.repeat([0, 1, 2], [3, 5, 1]), 2)
        return jnp.einsum("mk,gkn,mg->mn", x, w, owner, precision=precision)

    for got, expected in zip(curvature(ragged_scaled_dot), curvature(masked), strict=True):
        assert_close(got, np.float64(expected), 4 * HIGHEST)


def test_forward_mode_is_the_transpose_of_unrounded_gradients():
    recipe = dataclasses.replace(RECIPES["nvfp4"], gradients=None)
    (x, w, dy), sizes = groups.operands(2, 50, 24, 40), np.int32([33, 10])
    changes = x[::-1], w[::-1]

    def layer(x, w):
        return ragged_scaled_dot(x, w, sizes, "highest", recipe=recipe)

    _, tangent = jax.jit(lambda: jax.jvp(layer, (x, w), changes))()
    gradients = train(x, w, dy, sizes, recipe, "highest")[1:]
    expected = sum(np.vdot(*pair) for pair in zip(gradients, changes, strict=True))
    assert np.vdot(tangent, dy) == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize(
    ("name", "axes"),
    [("mxfp8", (0, None, 0)), ("none", (0, None, None)), ("nvfp4", (0, 0, 0))],
    ids=str,
)
def test_vmap_equals_a_loop(name, axes):
    (x, w, dy), recipe = groups.operands(2 * 3, 2 * 40, 24, 32), RECIPES[name]
    x, w, dy = x.reshape(2, 40, 32), w.reshape(2, 3, 32, 24), dy.reshape(2, 40, 24)
    stacked = x, w, np.int32([[7, -1, 20], [30, 5, 9]])
    x, w, sizes = (a[0] if axis is None else a for a, axis in zip(stacked, axes, strict=True))

    def layer(x, w, sizes):
        return ragged_scaled_dot(x, w, sizes, recipe=recipe)

    def pulled_back(x, w, sizes, dy):
        return layers.pulled_back(lambda x, w: layer(x, w, sizes), x, w, dy)

    outputs = jax.jit(jax.vmap(layer, axes))(x, w, sizes)
    _, *gradients = jax.jit(jax.vmap(pulled_back, (*axes, 0)))(x, w, sizes, dy)
    for i in range(2):
        own = [a[0 if axis is None else i] for a, axis in zip(stacked, axes, strict=True)]
        expected = groups.layer(*own[:2], dy[i], own[2], recipe or PLAIN)
        results = outputs[i], gradients[0][i], gradients[1][i]
        assert_none(groups.layer_violations(results, expected, own[2]))


def test_the_gradient_of_vmap_adds_up_the_examples():
    x, w, dy = groups.operands(3, 2 * 40, 24, 32)
    x, dy, sizes = x.reshape(2, 40, 32), dy.reshape(2, 40, 24), np.int32([[7, 0, 20], [30, 5, 5]])
    recipe = RECIPES["weights only"]
    layer = jax.vmap(functools.partial(ragged_scaled_dot, recipe=recipe), (0, None, 0))
    got = jax.jit(lambda: layers.pulled_back(lambda x, w: layer(x, w, sizes), x, w, dy))()
    y, dx, dw = zip(
        *(groups.layer(x[i], w, dy[i], sizes[i], recipe) for i in range(2)), strict=True
    )
    stacks = [np.stack([exact for exact, _ in result]) for result in (y, dx, dw)]
    layers.check(got, [(stacks[0], LOOSE), (stacks[1], LOOSE), (stacks[2].sum(0), LOOSE)])


def test_vmap_with_shared_weights_is_one_kernel_call(pretend_gpu):
    w = jax.eval_shape(lambda: jaxmma.quantize(jnp.ones((4, 256, 128)), "mxfp4", 1))
    x, sizes = jax.ShapeDtypeStruct((3, 8, 256), jnp.bfloat16), np.ones((3, 4), np.int32)
    pretend_gpu()
    lowered = machine.lower_for_cuda(jax.vmap(ragged_scaled_dot, (0, None, 0)), x, w, sizes)
    assert machine.handlers(lowered) == ["sm80_weight_only_grouped"]
    assert "while" not in lowered.as_text()
    assert "3x4x128x128xui8" not in lowered.as_text()


@pytest.mark.parametrize(
    ("name", "kernel"),
    [
        ("mxfp8", "sm90_mxfp8"),
        ("mxfp6", "sm90_mx_fold"),
        ("fp8", "sm90_fp8"),
        ("nvfp4", "sm90_bf16"),
    ],
)
def test_all_three_products_are_native(pretend_gpu, name, kernel):
    pretend_gpu()
    shapes = (32768, 4096), (4, 4096, 4096), (32768, 4096)
    operands = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]
    run = functools.partial(train.__wrapped__, recipe=Recipe.named(name))
    lowered = machine.lower_for_cuda(run, *operands, np.ones(4, np.int32))
    expected = [*["quantize_groups"] * 2, "quantize_both_axes", *[f"{kernel}_grouped"] * 3]
    assert sorted(machine.handlers(lowered)) == sorted(expected)
    assert "while" not in lowered.as_text()


@pytest.mark.parametrize("name", ["nvfp4", "whole axes", "none"])
def test_strict_promotion(name):
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        lowered = train.lower(*groups.operands(2, 9, 4, 5), np.int32([3, 5]), RECIPES[name])
    assert [result.shape for result in lowered.out_info] == [(9, 4), (9, 5), (2, 5, 4)]


@pytest.mark.parametrize("recipe", [None, "mxfp8"])
def test_the_checkpoint_policy_saves_the_product(recipe):
    x, w, _ = groups.operands(2, 9, 4, 32)

    def products(policy):
        layer = jax.checkpoint(
            lambda x: jnp.sin(ragged_scaled_dot(x, w, [4, 5], recipe=recipe)), policy=policy
        )
        return str(jax.make_jaxpr(jax.grad(lambda x: layer(x).sum()))(x)).count("jaxmma_scaled_dot")

    assert products(jaxmma.scaled_dots_saveable) == products(None) - 1


@pytest.mark.parametrize(
    ("recipe", "rows", "warns"),
    [
        ("fp8_row", 4096, True),
        ("fp8_tensor", 4096, True),
        ("fp8_row", 4095, False),
        ("fp8_fast", 4096, False),
    ],
)
def test_scales_that_span_a_large_group_warn(recipe, rows, warns):
    def loss(w, x):
        return jaxmma.ragged_scaled_dot(x, w, np.int32([9, 70]), recipe=recipe).sum()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", jaxmma.SlowPathWarning)
        jax.eval_shape(jax.grad(loss), abstract((2, 4096, 128)), abstract((rows, 4096)))
    assert any("'fp8_fast'" in str(warning.message) for warning in caught) == warns
