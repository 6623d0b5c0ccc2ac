"""On Auto axes, the codes and scales of a product's weights share one all-gather."""

import functools

import jax
import pytest
from jax import P

import jaxmma
from benchmarks.collectives import collectives
from jaxmma._src.mesh import joint_gather
from layers import pulled_back
from sharded import Program, assert_same, draw, mesh

X, DY, *WEIGHTS = draw(*[(256, 256)] * 4)
ROWS, COLUMNS = P(("data", "model")), P(None, ("data", "model"))
BYTES = 2 * (256 * 256 + 256 * 8)  # The codes and scales of both weights.


def layer(x, weights):
    return sum(jaxmma.linear(x, weights, recipe="mxfp8"))


def arrays_in_each_gather(function, args, specs, out_specs):
    expected = jax.jit(function)(*args)
    with jax.set_mesh(mesh("Auto")):
        program = Program(function, *jax.device_put(args, specs), out_shardings=out_specs)
    assert_same(program.results, expected)
    each = filter(None, map(collectives, program.text.splitlines()))
    return [len(arrays) for arrays in each if arrays[0].kind == "all-gather"]


def training(rows, weights, result):
    specs = rows, (weights, weights)
    step = functools.partial(pulled_back, layer)
    return arrays_in_each_gather(step, (X, tuple(WEIGHTS), DY), (*specs, result), (result, *specs))


@pytest.mark.parametrize("spec", [P("data"), P(("model", "data")), P("model", "data"), COLUMNS])
def test_each_pass_gathers_the_weights_together(spec):
    assert training(ROWS, spec, ROWS) == [4, 4]


@pytest.mark.parametrize(("least", "counts"), [(BYTES, [4, 4]), (BYTES + 1, [1] * 8)])
def test_small_gathers_are_left_to_xla(monkeypatch, least, counts):
    monkeypatch.setattr(joint_gather, "_LEAST_BYTES", least)
    assert training(ROWS, P("data"), ROWS) == counts


def test_the_weights_gradients_share_a_gather_of_their_input():
    assert training(ROWS, COLUMNS, COLUMNS) == [1] * 4


def test_both_passes_share_a_gather_of_a_stored_weight():
    def step(w, x, dy):
        return pulled_back(lambda x, _: jaxmma.scaled_dot(x, w), x, None, dy)

    w = jaxmma.quantize(WEIGHTS[0], "mxfp8", axis=0)
    specs = w.storage_spec(P("data")), ROWS, ROWS
    assert arrays_in_each_gather(step, (w, X, DY), specs, ROWS) == [1, 1]
