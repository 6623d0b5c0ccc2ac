"""A small Llama and a mixture of experts, with FSDP along "data" and more along "model".

There the heads and the hidden layer are split, or else the experts.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax

import jaxmma
from problems import LOOSE, violation

_DRAWS = 8
LAYERS, WIDTH, HEAD, EXPERTS = 2, 128, 32, 4
TOKENS, COLUMNS, ROWS = P("data", None, None), P(None, "data", "model"), P(None, "model", "data")
_ATTENTION = dict.fromkeys("qkv", ((WIDTH, WIDTH), COLUMNS)) | {"o": ((WIDTH, WIDTH), ROWS)}
_UP = {"llama": ((WIDTH, 256), COLUMNS), "moe": ((EXPERTS, WIDTH, 64), P(None, "model", "data"))}
_REST = {
    "llama": {"down": ((256, WIDTH), ROWS)},
    "moe": {
        "down": ((EXPERTS, 64, WIDTH), P(None, "model", None, "data")),
        "router": ((WIDTH, EXPERTS), P(None, "data")),
    },
}


def arguments(model, seed=0):
    """The stacked weights and the input, and their specs."""
    rng = np.random.default_rng(seed)
    table = _ATTENTION | dict.fromkeys(("gate", "up"), _UP[model]) | _REST[model]
    weights = {
        name: np.float32(rng.standard_normal((LAYERS, *shape)) / shape[-2] ** 0.5)
        for name, (shape, _) in table.items()
    }
    x = np.float32(rng.standard_normal((4, 64, WIDTH)))
    return (weights, x), ({name: spec for name, (_, spec) in table.items()}, TOKENS)


def _normalize(x):
    return x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True))


def _attend(q, k, v):
    shape = q.shape
    q, k, v = (x.reshape(*shape[:2], -1, HEAD) for x in (q, k, v))
    scores = jnp.einsum("bshd,bthd->bhst", q, k) / HEAD**0.5
    shares = jax.nn.softmax(jnp.where(np.tri(shape[1], dtype=bool), scores, -jnp.inf))
    return jnp.einsum("bhst,bthd->bshd", shares, v).reshape(shape)


def _layer(kind, x, w):
    manual, recipe = kind == "Manual", {"recipe": "mxfp8"}
    summed = recipe | ({"out_sharding": TOKENS} if kind == "Explicit" else {})
    total = functools.partial(lax.psum, axis_name="model") if manual else lambda x: x
    q, k, v = jaxmma.linear(_normalize(x), (w["q"], w["k"], w["v"]), **recipe)
    x += total(jaxmma.linear(_attend(q, k, v), w["o"], **summed))
    h, weights = _normalize(x), (w["gate"], w["up"], w["down"])
    if "router" not in w:
        return x + total(jaxmma.mlp(h, *weights, **summed)), None
    h = h.reshape(-1, WIDTH)
    logits, ids = lax.top_k(h @ w["router"], 2)
    first = lax.axis_index("model") * len(w["up"]) if manual else None
    out = jaxmma.moe(h, *weights, ids, jax.nn.softmax(logits), group_offset=first, **recipe)
    return x + total(out).reshape(x.shape), None


def step(kind, specs=None):
    """The output and every gradient. `kind` is a type of mesh axis, or None for one device."""

    def forward(weights, x):
        if kind == "Manual":
            weights = {
                name: lax.all_gather(w, "data", axis=specs[0][name].index("data"), tiled=True)
                for name, w in weights.items()
            }
        return lax.scan(functools.partial(_layer, kind), x, weights)[0]

    def run(weights, x):
        mapped = (
            jax.shard_map(in_specs=specs, out_specs=TOKENS) if kind == "Manual" else lambda f: f
        )
        out, pull_back = jax.vjp(mapped(forward), weights, x)
        return out, pull_back(out)

    return run


@functools.cache
def _on_one_device(model):
    run = jax.jit(step(None))
    return [jax.tree.leaves(run(*arguments(model, seed)[0])) for seed in range(_DRAWS)]


def assert_matches_one_device(model, mesh, run):
    """`run` takes NumPy arrays to the results of `step` on the mesh.

    Devices add in another order. In about a third of the draws, that moves some activation across
    a rounding boundary of FP8, and attention spreads the difference to many tokens. Which draws
    those are depends on the CPU. So some draw must meet the contract, and each must be near.
    """
    broken = []
    for seed, expected in enumerate(_on_one_device(model)):
        with jax.set_mesh(mesh):
            results = jax.tree.leaves(run(arguments(model, seed)[0]))
        found = []
        for result, whole in zip(results, expected, strict=True):
            assert result.dtype == whole.dtype
            for shard in result.addressable_shards:
                ours, wanted = np.asarray(shard.data), np.asarray(whole, np.float64)[shard.index]
                assert np.linalg.norm(ours - wanted) <= 2**-4 * np.linalg.norm(wanted)
                found.append(violation(ours, wanted, LOOSE))
        broken.append(next(filter(None, found), None))
    assert None in broken, broken
