"""Recipes and stored weights in `jnp.einsum`, Flax Linen and Flax NNX."""

import dataclasses
import doctest
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmma
import layers
from jaxmma import Recipe
from layers import check, pulled_back
from problems import LOOSE, assert_close, side

# Its roles differ, so a weight that is taken for the activations shows.
RECIPE = Recipe("fp8_row", "mxfp8", None)
OPERANDS = X, W, DY = layers.operands((6, 8, 32))
EXPECTED = layers.products(*OPERANDS, RECIPE)


def dot(**changes):
    return functools.partial(jaxmma.scaled_dot, recipe=dataclasses.replace(RECIPE, **changes))


def check_layer(layer):
    check(jax.jit(functools.partial(pulled_back, layer))(*OPERANDS), EXPECTED)


@pytest.fixture
def quantize_model(nnx):
    from jaxmma.nnx import quantize_model

    return quantize_model


def linear(nnx, kernel=W, **options):
    options = {"kernel_init": lambda *_: jnp.asarray(kernel), "use_bias": False} | options
    return nnx.Linear(*kernel.shape, rngs=nnx.Rngs(0), **options)


def test_einsum():
    check_layer(lambda x, w: jnp.einsum("mk,kn->mn", x, w, _dot_general=dot()))


def test_an_einsum_that_swaps_its_operands():
    swapped = dot(weight_side="lhs")
    check_layer(lambda x, w: jnp.einsum("mk,kn->nm", x, w, _dot_general=swapped).T)


def test_linen():
    dense = pytest.importorskip("flax.linen").Dense(8, use_bias=False, dot_general=dot())
    check_layer(lambda x, w: dense.apply({"params": {"kernel": w}}, x))


def test_nnx_recipe(nnx, quantize_model):
    model = linear(nnx)
    assert quantize_model(model, recipe=RECIPE) is model
    graph, state = nnx.split(model)
    assert graph == nnx.graphdef(quantize_model(nnx.clone(model), recipe=RECIPE))
    check_layer(lambda x, w: nnx.merge(graph, jax.tree.map(lambda _: w, state))(x))


def test_nnx_stored_weights_are_frozen(nnx, quantize_model):
    model = nnx.Sequential(linear(nnx, DY.T @ DY), linear(nnx, W.T))
    quantize_model(model, weights="mxfp8", filter=nnx.PathContains(1))
    frozen = side("mxfp8", W.T, -2).exact

    with jax.default_matmul_precision("highest"):
        gradients = nnx.jit(nnx.grad(lambda model: (model(DY) * X).sum()))(model)
    (gradient,) = jax.tree.leaves(gradients)
    assert_close(gradient, DY.T @ X @ frozen.T, LOOSE)


def test_nnx_stacked_general_layers(nnx, quantize_model):
    def make(scale):
        options = {"kernel_init": lambda *_: scale * W, "use_bias": False, "rngs": nnx.Rngs(0)}
        return nnx.LinearGeneral((4, 8), (2, 4), axis=(0, 2), **options)

    stack = quantize_model(nnx.vmap(make)(jnp.float32([1, 2])), weights="mxfp8")
    x = X.reshape(6, 4, 8).transpose(1, 0, 2)
    out = nnx.jit(nnx.scan(lambda layer: layer(x), in_axes=0, out_axes=0))(stack)
    assert (out.shape, out.dtype) == ((2, 6, 2, 4), jnp.float32)
    exact = X @ side("mxfp8", W, -2).exact
    assert_close(np.reshape(out, (2, 6, 8)), np.stack([exact, 2 * exact]), LOOSE)


def test_nnx_tied_kernels_stay_tied(nnx, quantize_model):
    first, second = linear(nnx, W.T), linear(nnx, W.T, dtype=jnp.bfloat16)
    second.kernel = first.kernel
    quantize_model(nnx.Sequential(first, second), weights="mxfp8")
    assert first.kernel is second.kernel
    assert jax.eval_shape(lambda: second(DY)).dtype == jnp.bfloat16
    with pytest.raises(ValueError, match=r"weights.*already"):
        quantize_model(first, weights="mxfp4")


@pytest.mark.filterwarnings("error:quantize_model")
def test_nnx_warns_of_the_matrices_that_it_cannot_reach(nnx, quantize_model):
    quantize_model(
        nnx.Sequential(linear(nnx), linear(nnx)), recipe="fp8", filter=nnx.PathContains(0)
    )
    experts = nnx.Einsum("td,edf->tef", (2, 8, 4), rngs=nnx.Rngs(0))
    with pytest.warns(UserWarning, match=r"left layers.1.kernel \[2, 8, 4\]. jaxmma.autocast"):
        quantize_model(nnx.Sequential(linear(nnx), experts), recipe="fp8")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "recipe and weights"),
        ({"recipe": "int8"}, "recipe 'int8'"),
        ({"recipe": Recipe(None, None, None, weight_side="lhs")}, "weight_side"),
        ({"weights": "fp8"}, "weights.*'fp8'"),
        ({"recipe": "fp8", "filter": False}, "filter=False selects nothing"),
        ({"recipe": "fp8", "filter": 3}, "filter.*3"),
        ({"recipe": "fp8", "model": {}}, "model.*dict"),
    ],
)
def test_nnx_bad_input(options, words, nnx, quantize_model):
    with pytest.raises((TypeError, ValueError), match=words):
        quantize_model(**{"model": linear(nnx)} | options)


def test_nnx_docstring(quantize_model):
    (example,) = doctest.DocTestFinder().find(
        quantize_model, globs={"quantize_model": quantize_model}
    )
    assert doctest.DocTestRunner(verbose=False).run(example) == (0, 4)
