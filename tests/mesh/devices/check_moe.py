"""`moe` on arrays that a mesh splits. `check_ragged.py` runs it under shard_map."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import P

import jaxmma
import sharded
from mixtures import Layer, assert_same, in_float64, jit, routings
from problems import HIGHEST


def run(f, layer, ids):
    def loss(layer):
        out = f(layer, ids)
        return (out**2).sum(), out

    return jax.grad(loss, has_aux=True)(layer)


@pytest.mark.parametrize(
    ("kind", "out_sharding", "biased"),
    [
        ("Explicit", None, True),
        ("Explicit", P(None, "model"), False),
        ("Auto", None, True),
        ("Auto", None, False),
    ],
)
def test_split_tokens_and_experts(kind, out_sharding, biased):
    mesh = sharded.mesh(kind, (2, 2))
    layer, ids = (
        Layer.drawn(12, 4, 2, gated=False, biased=biased),
        routings(12, 4, 2)["out of range"],
    )
    tokens, experts = (jax.NamedSharding(mesh, P(name)) for name in ("data", "model"))
    placed = jax.device_put(
        (layer, ids),
        (Layer(tokens, None, experts, experts, tokens, experts if biased else None), tokens),
    )
    moe = functools.partial(Layer.moe, out_sharding=out_sharding)
    with jax.set_mesh(mesh):
        results = jit(functools.partial(run, moe))(*placed)
    assert_same(results, in_float64(functools.partial(run, Layer.dense))(layer, ids), 4 * HIGHEST)
    if kind == "Explicit":
        assert jax.typeof(results[1]).sharding.spec == (out_sharding or P("data", None))


@pytest.mark.parametrize("kind", ["Explicit", "Auto"])
@pytest.mark.parametrize("bind", [functools.partial, jax.tree_util.Partial])
def test_an_activation_with_a_parameter(kind, bind):
    def total(slope, x, w):
        activation = bind(lambda slope, up: jnp.tanh(slope * up), slope)
        ids, weights = jnp.arange(32)[:, None] % 2, jnp.ones((32, 1))
        return jaxmma.moe(x, None, w, w, ids, weights, activation=activation).sum()

    function = jax.jit(jax.value_and_grad(total))
    arrays = jnp.linspace(0.05, 0.1, 32), *sharded.draw((32, 32), (2, 32, 32))
    with jax.set_mesh(sharded.mesh(kind)):
        found = function(*jax.device_put(arrays, (P("model"), P("data"), P(None, None, "model"))))
    sharded.assert_same(found, function(*arrays))
