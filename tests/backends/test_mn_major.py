"""Hopper's bfloat16 GEMM reads plain experts, and the rows of their gradient, where they lie."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import families
import groups
import jaxmma
import machine
from ffi_calls import Call, check_corruptions
from jaxmma._src.backends.cuda import sm90, tiles
from jaxmma._src.core.groups import Groups
from jaxmma._src.core.operand import Operand
from jaxmma._src.core.product import LONGEST_UNPROMOTED_K, Product, Tolerance
from machine import memcheck
from mixtures import Layer, assert_same, jit, routings, with_gradients
from problems import HIGHEST, assert_none, violation

MN_MAJOR, K_MAJOR = "sm90_bf16_mn_major_grouped", "sm90_bf16_grouped"
TILES = [tiles.Tile(width, cluster) for width in (128, 256) for cluster in (1, 2)]
SUMS = 5 * HIGHEST  # The products are exact, and the tensor cores truncate their sums.


@pytest.fixture
def hopper():
    machine.require_kernel("sm90_bf16")


def drawn(*shape):
    return families.gaussian(shape, sum(shape)).astype(jnp.bfloat16)


def gemm(tile, lhs, rhs, sizes, rows):
    """[M, K] x [G, K, N] or, if rhs is one matrix, the transpose of [rows, M] x [rows, N]."""
    wgrad = rhs.ndim == 2
    operands = Operand(lhs[None]), Operand(rhs.mT, mn_major=True)
    if wgrad:
        operands = Operand(lhs.T[None]), Operand(rhs.T[None])
    divided = Groups(sizes, rows).along(wgrad, unpadded=True)
    product = Product(*operands, Tolerance.LOOSE, np.dtype(np.float32), divided)
    return sm90.SM90_BF16.run(product, tile)


def compiled(tile, lhs, rhs, sizes):
    multiply = functools.partial(gemm, tile, rows=len(lhs))
    return machine.compiled([MN_MAJOR], multiply, lhs, rhs, sizes)


@pytest.mark.gpu
@pytest.mark.parametrize(("k", "n"), [(200, 328), memcheck(67, 13), (LONGEST_UNPROMOTED_K + 72, 8)])
def test_experts(hopper, k, n):
    x, w, named = drawn(421, k), drawn(5, k, n), groups.awkward_sizes(5, 421)
    exact, violations = np.float64(x) @ np.float64(w), {}
    for tile in TILES:
        run = compiled(tile, x, w, named["even"])
        for name, sizes in named.items():
            expected = np.zeros((len(x), n))
            for group, rows in enumerate(groups.spans(sizes, len(x))):
                expected[rows] = exact[group, rows]
            violations[f"{tile} {name}"] = groups.by_group(
                run(x, w, sizes)[0], expected, SUMS, sizes
            )
    assert_none(violations)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "m", "n"), [(421, 328, 200), memcheck(301, 13, 67), (40_000, 8, 16)]
)
def test_the_weight_gradient(hopper, rows, m, n):
    x, dy, named = drawn(rows, m), drawn(rows, n), groups.awkward_sizes(5, rows)
    violations = {}
    for tile in TILES:
        run = compiled(tile, x, dy, named["even"])
        for name, sizes in named.items():
            out = np.asarray(run(x, dy, sizes))
            for group, own in enumerate(groups.spans(sizes, rows)):
                expected = np.float64(x[own]).T @ np.float64(dy[own])
                empty = "is not zero" if out[group].any() else None
                found = violation(out[group], expected, SUMS) if expected.any() else empty
                violations[f"{tile} {name} {group}"] = found
    assert_none(violations)


@pytest.mark.gpu
@pytest.mark.memcheck
@pytest.mark.parametrize("sizes", [(3, 2, 1), (70, 64, 5)])
def test_a_group_reads_no_row_of_its_neighbours(hopper, sizes):
    x, dy, sizes = drawn(sum(sizes) + 2, 24), drawn(sum(sizes) + 2, 40), np.int32(sizes)
    own, run = groups.spans(sizes, len(x))[1], compiled(TILES[0], x, dy, sizes)
    expected = run(x, dy, sizes)[1]
    for rows in (x, dy):
        rows[: own.start] = rows[own.stop :] = np.nan
    assert np.isfinite(expected).all()
    np.testing.assert_array_equal(run(x, dy, sizes)[1], expected)


@pytest.mark.gpu
@pytest.mark.parametrize("rhs", [(3, 72, 40), (136, 40)])
def test_the_handler_checks_its_buffers(hopper, rhs):
    run = functools.partial(gemm, TILES[0], rows=136)
    check_corruptions(Call.recorded(run, drawn(136, 72), drawn(*rhs), np.int32([40, 0, 70])))


def gradients(store, x, w, sizes, **options):
    out, pull_back = jax.vjp(
        lambda x, w: jaxmma.ragged_scaled_dot(x, store(w), sizes, **options), x, w
    )
    return out, *pull_back(out)


@pytest.mark.parametrize("recipe", [None, jaxmma.Recipe(None, None, None)])
@pytest.mark.parametrize(
    ("store", "forward", "dgrad"),
    [
        pytest.param(lambda w: w, MN_MAJOR, K_MAJOR, id="as given"),
        pytest.param(lambda w: w.mT, K_MAJOR, MN_MAJOR, id="transposed"),
        pytest.param(lambda w: w.swapaxes(1, 2).astype("f4"), K_MAJOR, MN_MAJOR, id="cast"),
        pytest.param(lambda w: w.mT.mT, MN_MAJOR, K_MAJOR, id="twice"),
    ],
)
def test_the_order_is_that_in_memory(pretend_gpu, store, forward, dgrad, recipe):
    pretend_gpu()
    step = functools.partial(gradients, store, recipe=recipe)
    lowered = machine.lower_for_cuda(step, drawn(64, 32), drawn(2, 32, 32), np.int32([9, 50]))
    first, *rest = machine.handlers(lowered)
    assert first == forward and sorted(rest) == sorted([dgrad, MN_MAJOR])


@pytest.mark.native
@pytest.mark.parametrize("recipe", [None, "fp8_fast"])
def test_either_order_gives_the_same_layer(recipe):
    def swapped(layer):
        return layer._replace(gate=layer.gate.mT, up=layer.up.mT, down=layer.down.mT)

    def both(layer, stored, ids):
        plain = functools.partial(Layer.moe, recipe=recipe)
        out, gradients = with_gradients(lambda own, ids: plain(swapped(own), ids), stored, ids)
        return (out, swapped(gradients)), with_gradients(plain, layer, ids)

    layer = Layer.drawn(70, 4, 2, dtype="bfloat16")
    assert_same(*jit(both)(layer, swapped(layer), routings(70, 4, 2)["random"]), 1e-3)
