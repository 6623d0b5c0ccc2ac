"""`autocast` and `quantize_weights` on meshes."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import P, lax

import jaxmma
import sharded
from models import RECIPE, assert_same, decoded, dot, everywhere, normal, notes, with_gradients
from sharded import Program, both_kinds

SPECS = {"up": P(None, None, "model", None), "down": P(None, "model", None, None)}


def operands():
    params = {"up": normal(2, 64, 4, 32), "down": normal(2, 4, 32, 64)}
    return jax.device_put((params, normal(128, 64)), (SPECS, P("data")))


def block(kind, mm, params, x):
    """Tensor parallelism over the heads of stacked layers."""
    options = {"out_sharding": P("data", None)} if kind == "Explicit" else {}

    def layer(x, p):
        up = p["up"] if options else lax.with_sharding_constraint(p["up"], P(None, "model"))
        h = jnp.tanh(mm(x, up, (((1,), (0,)), ((), ()))))
        return mm(h, p["down"], (((1, 2), (0, 1)), ((), ())), **options), None

    return lax.scan(layer, x, params)[0]


def by_hand_on_each_device(mm, params, x):
    @jax.shard_map(in_specs=(SPECS, P("data")), out_specs=P("data"))
    def layer(p, x):
        h = mm(x, p["up"][0], (((1,), (0,)), ((), ())))
        return lax.psum(mm(h, p["down"][1], (((1, 2), (0, 1)), ((), ()))), "model")

    return layer(params, x)


def model(kind, manual):
    return by_hand_on_each_device if manual else functools.partial(block, kind)


@both_kinds
@pytest.mark.parametrize("manual", [False, True])
def test_training(kind, manual):
    fn = model(kind, manual)
    with jax.set_mesh(sharded.mesh(kind)):
        args = operands()
        got = with_gradients(everywhere(functools.partial(fn, lax.dot_general)), *args)
        wanted = with_gradients(functools.partial(fn, dot), *args)
    assert_same(got, wanted)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        assert a.sharding.is_equivalent_to(b.sharding, a.ndim)


@both_kinds
@pytest.mark.parametrize("manual", [False, True])
def test_serving_moves_no_weight(kind, manual):
    fn = functools.partial(model(kind, manual), lax.dot_general)
    with jax.set_mesh(sharded.mesh(kind)), jax.default_matmul_precision("highest"):
        params, x = operands()
        small = jaxmma.quantize_weights(fn, params, x, format="nvfp4", filter="")
        program = Program(jaxmma.autocast(fn), small, x)
        assert notes(jaxmma.autocast(fn), small, x) == ["", ""]
        assert_same(program.results, jax.jit(fn)(jax.device_put(decoded(small), SPECS), x))
    assert program.kinds() == {("all-reduce", "f32")}


@both_kinds
def test_an_mlp_with_tensor_parallelism(kind):
    options = {"out_sharding": P("data", None)} if kind == "Explicit" else {}

    def plain(p, x):
        hidden = jax.nn.silu(x @ p[0] + p[3]) * (x @ p[1])
        return x + jnp.dot(hidden, p[2], **options)

    def by_hand(p, x):
        biases = p[3], None, None
        return jaxmma.mlp(x, *p[:3], biases=biases, residual=x, recipe=RECIPE, **options)

    params = normal(64, 128), normal(64, 128, seed=1), normal(128, 64), normal(128)
    specs = P(None, "model"), P(None, "model"), P("model"), P("model")
    with jax.set_mesh(sharded.mesh(kind)):
        args = jax.device_put((params, normal(128, 64)), (specs, P("data")))
        assert notes(everywhere(plain), *args) == ["mlp, bias, silu", "mlp", "mlp, residual"]
        assert_same(with_gradients(everywhere(plain), *args), with_gradients(by_hand, *args))


@pytest.mark.parametrize("split", ["heads", "features"])
def test_an_mlp_with_head_axes_on_an_explicit_mesh(split):
    """It is fused only if flattening those axes moves nothing."""
    axes = ("model", None) if split == "heads" else (None, "model")

    def model(mm, p, x):
        up, gate = (mm(x, w, (((1,), (0,)), ((), ()))) for w in p[:2])
        numbers = ((1, 2), (0, 1)), ((), ())
        return x + mm(jax.nn.silu(gate + p[3]) * up, p[2], numbers, out_sharding=P("data", None))

    params = normal(64, 4, 64), normal(64, 4, 64, seed=1), normal(4, 64, 64), normal(4, 64)
    specs = P(None, *axes), P(None, *axes), P(*axes, None), P(*axes)
    cast = everywhere(functools.partial(model, lax.dot_general))
    with jax.set_mesh(sharded.mesh("Explicit")):
        args = jax.device_put((params, normal(128, 64)), (specs, P("data")))
        fused = [note for note in notes(cast, *args) if note.startswith(("mlp", "linear"))]
        assert fused == (["mlp, bias, silu", "mlp", "mlp, residual"] if split == "heads" else [])
        got = Program(functools.partial(with_gradients, cast), *args)
        assert_same(got.results, with_gradients(functools.partial(model, dot), *args))
    assert {kind for kind, _ in got.kinds()} == {"all-reduce"}


def test_a_projection_onto_heads_keeps_its_out_sharding():
    def model(mm, p, x):
        options = {"out_sharding": P("data", "model", None)}
        return [mm(x, w, (((1,), (0,)), ((), ())), **options) for w in p]

    params = normal(128, 4, 32), normal(128, 2, 32)
    cast = everywhere(functools.partial(model, lax.dot_general))
    with jax.set_mesh(sharded.mesh("Explicit")):
        args = jax.device_put((params, normal(128, 128)), (P("data", "model"), P("data")))
        assert notes(cast, *args) == ["linear of 2 weights"] * 2
        got = with_gradients(cast, *args)
        wanted = with_gradients(functools.partial(model, dot), *args)
    assert_same(got, wanted)
    assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, wanted)


def test_shard_map_of_a_weight_that_is_on_no_mesh():
    q = jax.eval_shape(lambda: jaxmma.quantize(normal(64, 32), "mxfp4"))

    @jax.shard_map(in_specs=(P("data"), P()), out_specs=P(None, "data"), axis_names={"data"})
    def fn(w, x):
        return x @ w.T

    x = normal(2, 32)
    with jax.set_mesh(sharded.mesh("Explicit,Auto")):
        assert notes(jaxmma.autocast(fn), q, x) == [""]


@both_kinds
def test_a_tied_table(kind):
    options = {"out_sharding": P("data", None, None)} if kind == "Explicit" else {}

    def fn(table, tokens):
        rows = table.at[tokens].get(mode="fill", **options)
        return jnp.einsum("btd,vd->btv", rows, table)

    with jax.set_mesh(sharded.mesh(kind)), jax.default_matmul_precision("highest"):
        table = jax.device_put(normal(64, 32), P("model"))
        tokens = jax.device_put(jnp.arange(8).reshape(4, 2) * 9, P("data"))
        small = jaxmma.quantize_weights(fn, table, tokens, format="mxfp4", filter="")
        assert_same(jaxmma.autocast(fn)(small, tokens), jax.jit(fn)(decoded(small), tokens))


@both_kinds
def test_the_shapes_of_a_quantized_nnx_model(nnx, kind):
    from jaxmma.nnx import quantize_model

    def build():
        init = nnx.with_partitioning(nnx.initializers.ones, (None, "model"))
        layer = nnx.Linear(64, 8, kernel_init=init, rngs=nnx.Rngs(0))
        return quantize_model(layer, weights="nvfp4")

    with jax.set_mesh(sharded.mesh(kind)):
        abstract, real = nnx.eval_shape(build), build()
    assert abstract.kernel[...].shape == (64, 8)
    for a, b in zip(jax.tree.leaves(abstract.kernel), jax.tree.leaves(real.kernel), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        assert kind == "Auto" or a.sharding.spec == jax.typeof(b).sharding.spec
