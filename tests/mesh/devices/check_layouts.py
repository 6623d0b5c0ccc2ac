"""In each layout a layer matches one device, works on shards, and moves only what it must."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jaxmma
from jaxmma import Recipe
from layers import pulled_back, step
from problems import LOOSE, side
from sharded import Program, assert_same, assert_sharded, both_kinds, draw, mesh

BATCH, SEQUENCE, K, N = 8, 256, 512, 1536
M = BATCH * SEQUENCE
X, W, DY = draw((BATCH, SEQUENCE, K), (K, N), (BATCH, SEQUENCE, N))
GATHER, SUM, SCATTER = "all-gather", "all-reduce", "reduce-scatter"
RECIPES = {
    "mxfp6": "mxfp6",
    "fp8": "fp8",
    "nvfp4": Recipe("nvfp4", "nvfp4_16x16", "nvfp4", hadamard=True),
    "mxfp4": Recipe("mxfp4", "mxfp4", "mxfp4", hadamard=True),
    "whole": Recipe("fp8_row", "fp8_tensor", "fp8_row"),
}


class Layout(NamedTuple):
    """Specs; the mesh axes that split a device's product; and each collective, with its matrix."""

    x: P
    w: P
    y: P
    splits: dict
    moves: list


DATA, COLUMNS = P("data"), P("data", None, "model")
LAYOUTS = {
    "data": Layout(DATA, P(), DATA, {"m": "data"}, [(SUM, "kn")]),
    "fsdp": Layout(DATA, P("data"), DATA, {"m": "data"}, [(GATHER, "kn"), (SCATTER, "kn")]),
    "column": Layout(P(), P(None, "model"), P(None, None, "model"), {"n": "model"}, [(SUM, "mk")]),
    "row": Layout(P(None, None, "model"), P("model"), P(), {"k": "model"}, [(SUM, "mn")]),
    "fsdp_column": Layout(
        DATA, P("data", "model"), COLUMNS, {"m": "data", "n": "model"},
        [(GATHER, "kn"), (SCATTER, "kn"), (SUM, "mk")],
    ),
    "fsdp_row": Layout(
        COLUMNS, P("model", "data"), DATA, {"m": "data", "k": "model"},
        [(GATHER, "kn"), (SCATTER, "kn"), (SUM, "mn")],
    ),
    "sequence_to_column": Layout(
        P("data", "model"), P(None, "model"), COLUMNS, {"m": "data", "n": "model"},
        [(GATHER, "mk"), (SCATTER, "mk"), (SUM, "kn")],
    ),
    "row_to_sequence": Layout(
        COLUMNS, P("model"), P("data", "model"), {"m": "data", "k": "model"},
        [(SCATTER, "mn"), (GATHER, "mn"), (SUM, "kn")],
    ),
}  # fmt: skip


@functools.cache
def on_one_device(recipe):
    return jax.jit(step(recipe))(X, W, DY)


def train(recipe, layout):
    args = jax.device_put((X, W, DY), layout[:3])
    program = Program(step(recipe, layout.y), *args, out_shardings=(layout.y, layout.x, layout.w))
    assert_same(program.results, on_one_device(recipe))
    return program


@pytest.mark.parametrize("devices", [4, 8])
@pytest.mark.parametrize("name", LAYOUTS)
@both_kinds
def test_training(kind, name, devices):
    layout, grid = LAYOUTS[name], mesh(kind, (devices // 2, 2))
    with jax.set_mesh(grid):
        program = train("mxfp8", layout)

    shards = {axis: grid.shape[name] for axis, name in layout.splits.items()}
    local = {axis: size // shards.get(axis, 1) for axis, size in {"m": M, "n": N, "k": K}.items()}
    expected = []
    for move, (rows, columns) in layout.moves:
        count = local[rows] * local[columns]
        if move == GATHER:  # The codes and scales of both orientations.
            expected += [(move, "u8", count), (move, "u8", count // 32)] * 2
        else:
            expected.append((move, "f32", 4 * count))
    assert program.moves() == sorted(expected)

    matrices = [(local[rows], local[columns]) for rows, columns in ("mk", "kn", "mn")]
    for x, spec in zip((X, W, DY), layout, strict=False):
        *rows, columns = jax.NamedSharding(grid, spec).shard_shape(x.shape)
        matrices.append((np.prod(rows), columns))
    assert program.call_shapes() == {tuple(sorted(shape)) for shape in matrices}


@both_kinds
@pytest.mark.parametrize("name", ["data", "fsdp_column", "row_to_sequence"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_other_recipes(recipe, name, kind):
    with jax.set_mesh(mesh(kind)):
        program = train(RECIPES[recipe], LAYOUTS[name])
    expected = {(move, "u8" if move == GATHER else "f32") for move, _ in LAYOUTS[name].moves}
    assert program.kinds(least=K * N // 8) == expected  # Scales and maxima are smaller.


@both_kinds
def test_one_axis_split_eight_ways(kind):
    both = P(("data", "model"))
    with jax.set_mesh(mesh(kind)):
        program = train("mxfp8", Layout(both, both, both, {}, []))
    assert program.kinds() == {(GATHER, "u8"), (SCATTER, "f32")}
    assert (K // 8, N) in program.call_shapes()


@pytest.mark.parametrize(
    ("kind", "recipe", "shape"),
    [("Explicit", "mxfp8", (2, 4)), ("Auto", "nvfp4", (1, 8)), ("Auto", "whole", (2, 4))],
)
def test_split_sequences_stay_in_place(kind, recipe, shape):
    tokens = P("data", "model")
    with jax.set_mesh(mesh(kind, shape)):
        program = train(RECIPES.get(recipe, recipe), Layout(tokens, P(), tokens, {}, []))
    assert {move[0] for move in program.moves()} == {SUM}
    assert (M // 8, N) in program.call_shapes()


@pytest.mark.parametrize("kinds", ["Explicit,Auto", "Auto,Explicit"])
def test_a_mesh_of_both_kinds(kinds):
    layout = LAYOUTS["fsdp_column"]
    with jax.set_mesh(mesh(kinds)):
        program = train("mxfp8", layout)
    assert program.kinds() - {(SCATTER, "f32")} == {(GATHER, "u8"), (SUM, "f32")}


@both_kinds
@pytest.mark.parametrize("name", ["fsdp", "column", "row", "fsdp_row"])
@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "fp8_128x128", "fp8_row"])
def test_stored_weights(format, name, kind):
    layout, w = LAYOUTS[name], side(format, W, -2)

    def layer(x, q, dy):
        y, pull_back = jax.vjp(lambda x: jaxmma.scaled_dot(x, q, out_sharding=layout.y), x)
        return y, *pull_back(dy)

    with jax.set_mesh(mesh(kind)):
        specs = layout.x, w.value.storage_spec(layout.w), layout.y
        args = jax.device_put((X, w.value, DY), specs)
        program = Program(layer, *args, out_shardings=(layout.y, layout.x))
    assert_same(program.results, [np.float32(X @ w.exact), np.float32(DY @ w.exact.T)], LOOSE)
    moves = [move for move, matrix in layout.moves if move == GATHER or matrix != "kn"]
    expected = {(move, "u8" if move == GATHER else "f32") for move in moves}
    assert program.kinds(least=K * N // 8) == expected


@both_kinds
@pytest.mark.parametrize("name", ["fsdp_column", "row_to_sequence"])
@pytest.mark.parametrize("operands", ["arrays", "scales"])
def test_two_quantized_operands(operands, name, kind):
    layout, prefix = LAYOUTS[name], "scaled:" * (operands == "scales")
    # jax 0.10 cannot pass a sharded float4 array to a compiled function.
    x, w = side("scaled:mxfp8_e5m2" if prefix else "nvfp4", X), side(prefix + "mxfp8", W.T)
    specs = layout.x, P(*(*layout.w, None)[1::-1])

    def layer(x, w, x_scale, w_scale):
        options = {"lhs_scale": x_scale, "rhs_scale": w_scale, "out_sharding": layout.y}
        return jaxmma.scaled_dot(x, w, (((2,), (1,)), ((), ())), None, jnp.float32, **options)

    with jax.set_mesh(mesh(kind)):
        if operands == "arrays":
            specs = x.value.storage_spec(specs[0]), w.value.storage_spec(specs[1])
        scales = jax.device_put((x.scale, w.scale), specs) if prefix else (None, None)
        program = Program(layer, *jax.device_put((x.value, w.value), specs), *scales)
    assert_same(program.results, np.float32(x.exact @ w.exact.T), LOOSE)
    assert_sharded(program.results, layout.y)
    if kind == "Explicit" or operands == "scales" or "fsdp" in name:  # Each sequence has a scale.
        # XLA's CPU compiler gathers float8 as float16.
        assert program.kinds() - {(GATHER, "f16")} <= {
            (GATHER, "u8") if "fsdp" in name else (SCATTER, "f32")
        }


@both_kinds
def test_a_split_batch_of_matrices(kind):
    x, w, dy = draw((4, 2, 64, 96), (4, 2, 96, 32), (4, 2, 64, 32))
    with jax.set_mesh(mesh(kind, (2, 2))):
        program = Program(step(RECIPES["nvfp4"]), *jax.device_put((x, w, dy), P("data", "model")))
    assert_same(program.results, jax.jit(step(RECIPES["nvfp4"]))(x, w, dy))
    assert kind == "Auto" or program.moves() == []


def test_two_split_contracted_axes():
    x, w, dy = draw((128, 4, 128), (4, 128, 64), (128, 64))
    axes = ((1, 2), (0, 1)), ((), ())
    layer = functools.partial(jaxmma.scaled_dot, dimension_numbers=axes, recipe="mxfp8")
    with jax.set_mesh(mesh("Explicit")):
        args = jax.device_put((x, w, dy), (P("data", "model"), P("model", "data"), P("data")))
        program = Program(functools.partial(pulled_back, layer), *args)
    assert_same(program.results, pulled_back(layer, x, w, dy))
    assert program.kinds() == {(GATHER, "u8"), (SCATTER, "f32"), (SUM, "f32")}


def test_default_types_follow_the_operands():
    def spec(x, w):
        args = jax.device_put((X, W), (x, w))
        return jax.eval_shape(
            functools.partial(jaxmma.scaled_dot, recipe="mxfp8"), *args
        ).sharding.spec

    with jax.set_mesh(mesh("Explicit")):
        assert spec(DATA, P("data", "model")) == COLUMNS
        assert spec(COLUMNS, P("model", "data")) == P("data", None, None)
        assert spec(P("data", "model"), P(None, "model")) == P("data", "model", None)


@both_kinds
@pytest.mark.parametrize(
    ("options", "total"),
    [({}, 0), ({"precision": "highest"}, 1), ({"preferred_element_type": jnp.float32}, 1)],
)
def test_a_split_sum_travels_in_the_results_dtype(options, total, kind):
    """The two halves of K nearly cancel, so rounding either to bfloat16 leaves nothing."""
    x = jnp.zeros((8, 64), jnp.bfloat16).at[:, :2].set(jnp.bfloat16([1024, 1])).at[:, 32].set(-1024)
    q = jaxmma.quantize(np.ones((64, 8), np.float32), "mxfp8", axis=0)
    with jax.set_mesh(mesh(kind)):
        args = jax.device_put((x, q), (P(None, "model"), q.storage_spec(P("model"))))
        out = jax.jit(functools.partial(jaxmma.scaled_dot, **options))(*args)
    np.testing.assert_array_equal(np.float32(out), total)


@both_kinds
@pytest.mark.parametrize("recipe", [None, "mxfp8"])
def test_out_sharding_of_whole_operands(recipe, kind):
    grid = mesh(kind)
    x, w = draw((128, 64), (64, 64))
    sharding = jax.NamedSharding(grid, P("data", "model"))
    layer = functools.partial(jaxmma.scaled_dot, recipe=recipe)
    with jax.set_mesh(grid):
        outs = [layer(x, w, out_sharding=each) for each in (sharding, sharding.spec)]
    for out in (*outs, layer(x, w, out_sharding=sharding)):
        assert_sharded(out, sharding.spec)
        assert_same(out, layer(x, w))


def test_explain_describes_a_share():
    with jax.set_mesh(mesh("Explicit")):
        x, w = jax.device_put((X, W), (DATA, P("data", "model")))
        plan = str(jaxmma.explain(x, w, recipe="mxfp8"))
    assert f"[1, {M // 4}, {K}]" in plan
    assert f"[1, {N // 2}, {K}]" in plan
