"""A layer under a recipe, composed in NumPy from the oracle's quantizer."""

import functools

import jax
import numpy as np

import jaxmma
import oracle
from jaxmma._src.core.hadamard import SIGNS
from problems import LOOSE, TIGHT, assert_none, violation


def rounded(x, format, recipe):
    """The float64 values of x, quantized along its last axis."""
    if format is None:
        return x.astype(np.float64)
    floor = recipe.scale_rounding == "floor"
    return oracle.quantize(x, format.name, floor=floor).values(np.float64)


def _rotated(x, size):
    matrix = np.ones((1, 1))
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    matrix *= [-1 if SIGNS >> i & 1 else 1 for i in range(size)]
    x = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % size)])
    return (x.reshape(-1, size) @ matrix.T).reshape(x.shape)


def products(x, w, dy, recipe):
    """The output and both gradients for x [..., M, K] and w [..., K, N], with their bounds."""

    def product(lhs, lhs_format, rhs, rhs_format):
        tight = lhs_format and rhs_format and lhs_format.scale == rhs_format.scale
        exact = rounded(lhs, lhs_format, recipe) @ rounded(rhs, rhs_format, recipe).mT
        return exact, TIGHT if tight else LOOSE

    inputs, errors = x.mT, dy.mT
    if recipe.hadamard:
        size = 32 if recipe.gradients.block[1] == 32 else 16
        inputs, errors = _rotated(inputs, size) / size, _rotated(errors, size)
    return (
        product(x, recipe.activations, w.mT, recipe.weights),
        product(dy, recipe.gradients, w, recipe.weights),
        product(inputs, recipe.saved_activations or recipe.activations, errors, recipe.gradients),
    )


def operands(shape):
    """x, w and dy for (..., M, N, K). On this grid, a Hadamard transform is exact in float32."""
    *batch, m, n, k = shape
    rng = np.random.default_rng(0)
    shapes = (*batch, m, k), (*batch, k, n), (*batch, m, n)
    return [np.float32(np.round(rng.standard_normal(shape) * 1024) / 1024) for shape in shapes]


def pulled_back(function, x, w, dy):
    out, pull_back = jax.vjp(function, x, w)
    return out, *pull_back(dy)


def step(recipe, out_sharding=None):
    """A function from x, w and dy to a product's output and two gradients."""
    layer = functools.partial(jaxmma.scaled_dot, recipe=recipe, out_sharding=out_sharding)
    return functools.partial(pulled_back, layer)


def check(results, expected):
    names = "output", "input gradient", "weight gradient"
    found = (violation(got, *wanted) for got, wanted in zip(results, expected, strict=True))
    assert_none(dict(zip(names, found, strict=True)))
