"""Ragged products and `moe`, with the experts split in each way."""

import functools
import importlib.util
import pathlib

import jax
import numpy as np
import pytest
from jax import P

import groups
import jaxmma
import layers
import sharded
from problems import LOOSE, assert_close, assert_none
from sharded import Program, assert_same, both_kinds, draw

EXAMPLE = pathlib.Path(__file__).parents[3] / "examples" / "moe.py"


def test_the_example():
    spec = importlib.util.spec_from_file_location("moe", EXAMPLE)
    spec.loader.exec_module(moe := importlib.util.module_from_spec(spec))
    mesh = jax.make_mesh(
        (4,), ("experts",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:4]
    )
    parameters = moe.initial_parameters(jax.random.key(0))
    x, dy = jax.random.normal(jax.random.key(1), (2, 64, moe.WIDTH))

    def run(layer):
        return jax.jit(functools.partial(layers.pulled_back, layer))(parameters, x, dy)

    parallel = run(functools.partial(moe.layer, mesh, recipe="mxfp8"))
    single = run(functools.partial(moe.local_experts, first=0, recipe="mxfp8"))
    for got, expected in zip(*map(jax.tree.leaves, (parallel, single)), strict=True):
        assert_close(got, np.float64(expected), LOOSE)


GATHER, SUM, SCATTER = ("all-gather", "u8"), ("all-reduce", "f32"), ("reduce-scatter", "f32")
G, M, N, K = 4, 512, 256, 512
SIZES = np.int32([150, 0, 33, 290])
# The specs of x, w and y; the collectives; and a device's share of the forward product.
LAYOUTS = {
    "data": (P("data"), P(), P("data"), {SUM}, (M // 4, N)),
    "fsdp": (P("data"), P(None, "data"), P("data"), {GATHER, SCATTER}, (M // 4, N)),
    "column": (P(), P(None, None, "model"), P(None, "model"), {SUM}, (M, N // 2)),
    "row": (P("data", "model"), P(None, "model"), P("data"), {SUM}, (M // 4, N)),
    "experts": (P("data"), P("model"), P("data"), {SUM}, (M // 4, N)),
    "experts and rows": (P("data"), P("data"), P("data"), {GATHER, SCATTER}, None),
    "experts and fsdp": (P("data"), P("model", "data"), P("data"), {GATHER, SCATTER, SUM}, None),
}


def step(recipe, out_sharding=None, **options):
    def run(x, w, dy, sizes):
        def layer(x, w):
            given = {"recipe": recipe, "out_sharding": out_sharding, **options}
            return jaxmma.ragged_scaled_dot(x, w, sizes, **given)

        return layers.pulled_back(layer, x, w, dy)

    return run


def train(kind, name, recipe, sizes=SIZES, **options):
    (x, w, y, *_), operands = LAYOUTS[name], groups.operands(G, M, N, K)
    with jax.set_mesh(sharded.mesh(kind)):
        args = jax.device_put((*operands, sizes), (x, w, y, P()))
        program = Program(step(recipe, y, **options), *args, out_shardings=(y, x, w))
    return program, operands


def assert_right(program, operands, recipe):
    expected = groups.layer(*operands, SIZES, recipe or jaxmma.Recipe(None, None, None))
    assert_none(groups.layer_violations(program.results, expected, SIZES))


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *(("Explicit", name) for name in ("data", "row", "experts", "experts and fsdp")),
        *(("Auto", name) for name in ("fsdp", "column", "experts", "experts and rows")),
    ],
)
def test_training(name, kind):
    program, operands = train(kind, name, "mxfp8")
    assert_right(program, operands, jaxmma.Recipe.named("mxfp8"))
    *_, moves, share = LAYOUTS[name]
    assert program.kinds(least=64) == moves
    assert share is None or "f32[1,{},{}]".format(*share) in program.text


@pytest.mark.parametrize(
    ("kind", "name", "recipe"),
    [
        ("Explicit", "experts and fsdp", None),
        ("Explicit,Auto", "experts and fsdp", jaxmma.Recipe.named("mxfp8")),
        ("Auto", "experts and fsdp", jaxmma.Recipe("fp8_tensor", "nvfp4_16x16", "fp8_row")),
    ],
)
def test_other_recipes(kind, name, recipe):
    assert_right(*train(kind, name, recipe), recipe)


@pytest.mark.parametrize("kind", ["Explicit", "Auto"])
@pytest.mark.parametrize(
    "recipe", [None, jaxmma.Recipe(None, None, None), jaxmma.Recipe.named("mxfp8")]
)
def test_experts_that_are_stored_transposed(kind, recipe):
    def run(x, w, dy, sizes):
        def layer(x, w):
            return jaxmma.ragged_scaled_dot(x, w.mT, sizes, recipe=recipe, out_sharding=P("data"))

        y, dx, dw = layers.pulled_back(layer, x, w, dy)
        return y, dx, dw.mT

    x, w, dy = operands = groups.operands(G, M, N, K)
    with jax.set_mesh(sharded.mesh(kind)):
        specs = P("data"), P("model", None, "data"), P("data"), P()
        program = Program(run, *jax.device_put((x, w.mT, dy, SIZES), specs))
    assert_right(program, operands, recipe)


def test_blocks_along_the_rows_start_again_on_each_device():
    """So the weight gradient differs from one device's, but is no further from the truth."""
    program, operands = train("Explicit", "row", "nvfp4", key=jax.random.key(0))
    single, exact = (jax.jit(step(recipe))(*operands, SIZES) for recipe in ("nvfp4", None))
    assert_same(program.results[0], single[0])
    for got, alone, truth in zip(program.results, single, exact, strict=True):
        assert np.linalg.norm(np.asarray(got) - truth) < 1.05 * np.linalg.norm(alone - truth)


def test_group_offset():
    sizes = np.int32([20, *SIZES, 7])
    program, operands = train("Auto", "experts", "mxfp8", sizes, group_offset=1)
    assert_same(program.results, jax.jit(step("mxfp8", group_offset=1))(*operands, sizes), LOOSE)


@both_kinds
def test_large_experts_stay_where_they_are(kind):
    x, w = draw((16, 256), (8, 256, 256))
    q, sizes = jaxmma.quantize(w, "mxfp4", axis=1), np.int32([3, 0, 1, 5, 0, 2, 1, 3])
    with jax.set_mesh(sharded.mesh(kind)):
        args = jax.device_put((x, q, sizes), (P("data"), q.storage_spec(P("data")), P()))
        program = Program(jaxmma.ragged_scaled_dot, *args, out_shardings=P("data"))
    assert_same(program.results, jaxmma.ragged_scaled_dot(x, q, sizes))
    assert max(size for *_, size in program.moves()) <= x.nbytes


def test_vmap_over_split_examples():
    x, w, dy = draw((8, 64, 64), (4, 64, 32), (8, 64, 32))
    sizes = np.random.default_rng(0).multinomial(60, [0.25] * 4, 8).astype(np.int32)

    def run(x, w, dy, sizes):
        layer = functools.partial(jaxmma.ragged_scaled_dot, recipe="mxfp8")
        return layers.pulled_back(lambda x, w: jax.vmap(layer, (0, None, 0))(x, w, sizes), x, w, dy)

    with jax.set_mesh(sharded.mesh("Explicit")):
        specs = P("data"), P(), P("data"), P("data")
        program = Program(run, *jax.device_put((x, w, dy, sizes), specs))
    assert_same(program.results, jax.jit(run)(x, w, dy, sizes), LOOSE)
    assert program.kinds() == {SUM}


def test_a_jit_without_a_mesh_context():
    x, w, _ = groups.operands(G, M, N, K)
    rows, whole = (jax.NamedSharding(sharded.mesh("Auto"), spec) for spec in (P("data"), P()))
    layer = functools.partial(jaxmma.ragged_scaled_dot, recipe="mxfp8")
    program = Program(layer, x, w, SIZES, in_shardings=(rows, whole, whole))
    assert_same(program.results, layer(x, w, SIZES))
    assert program.moves() == []


# Those of gate and up, and of down; and the collectives.
EXPERTS = {
    "data": (P(), P(), {SUM}),
    "fsdp and tensor": (P(None, "data", "model"), P(None, "model", "data"), {GATHER, SCATTER, SUM}),
    "experts and fsdp": (P("model", "data"), P("model", None, "data"), {GATHER, SCATTER, SUM}),
}


@functools.cache
def mixture(biased):
    rng = np.random.default_rng(0)
    x, dy, choices, bias = draw((512, 128), (512, 128), (512, 2), (4, 128))
    weights = [w / 16 for w in draw(*[(4, 128, 128)] * 3)]

    def run(x, dy, ids, choices, weights, bias):
        def layer(x, choices, weights, bias):
            biases = (None, bias, bias) if biased else None
            return jaxmma.moe(x, *weights, ids, choices, biases=biases, recipe="mxfp8")

        out, pull_back = jax.vjp(layer, x, choices, weights, bias)
        return out, *pull_back(dy)

    arrays = x, dy, rng.integers(-1, 5, (512, 2), np.int32), choices, weights, bias
    return run, arrays, jax.jit(run)(*arrays)


@pytest.mark.parametrize(
    ("kind", "name"),
    [("Auto", "data"), ("Explicit", "fsdp and tensor"), ("Auto", "experts and fsdp")],
)
def test_moe(name, kind):
    (up, down, moves), tokens = EXPERTS[name], P("data")
    run, arrays, expected = mixture(name == "data")
    with jax.set_mesh(sharded.mesh(kind)):
        args = jax.device_put(arrays, (*[tokens] * 4, [up, up, down], P()))
        program = Program(run, *args, out_shardings=(*[tokens] * 3, [up, up, down], P()))
    assert_same(program.results, expected, LOOSE)
    assert program.kinds(least=512) == moves


def test_reduced_experts_leave_their_sum_for_later():
    run, arrays, expected = mixture(False)
    with jax.set_mesh(sharded.mesh("Explicit")):
        *args, weights, bias = jax.device_put(arrays, (*[P("data")] * 4, P(), P()))
        program = Program(run, *args, jax.reshard(weights, P(reduced={"data"})), bias)
        totals = jax.reshard(program.results[3], P())
    assert program.moves() == []
    assert_same(totals, expected[3], LOOSE)
