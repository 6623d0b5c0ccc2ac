"""A small Llama and a mixture of experts, with FSDP along "data" and more along "model".

There the heads and the hidden layer are split, or else the experts.

Devices add in another order than one does. A last bit can then move a value across a rounding
boundary of FP8, and attention spreads that step to many tokens. So a quantizer here gets the same
bits on a mesh as on one device. Between the layers, `_settled` sees to that. Within `mlp` and
`moe`, the factors lie on grids so coarse that float32 holds every partial sum exactly.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax

import jaxmma
from problems import LOOSE, assert_close

_DRAWS = 4
_WEIGHT_STEP, _VALUE_STEP, _NOISE = 2**-8, 2**-4, 2**-12
LAYERS, WIDTH, HEAD, EXPERTS, TOP_K = 2, 128, 32, 4, 2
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
_PLACES = (  # The width of each value that is settled, and the mesh axis that splits it.
    dict.fromkeys(("x", "o", "h", "down"), (WIDTH, None))
    | dict.fromkeys(("q", "k", "v", "attended"), (WIDTH, "model"))
    | {"shares": (TOP_K, None)}
)


def _weights(model):
    return _ATTENTION | dict.fromkeys(("gate", "up"), _UP[model]) | _REST[model]


def specs_of(model):
    """Those of the arguments of `step`."""
    seen = {name: (P(None, "data", None, axis),) * 2 for name, (_, axis) in _PLACES.items()}
    return {name: spec for name, (_, spec) in _weights(model).items()}, TOKENS, seen


def _on_grid(x, step):
    return (x / step).round() * step


def _draw(model, seed):
    """The stacked weights, the input, and NaN for what one device has yet to see."""
    rng = np.random.default_rng(seed)
    weights = {
        name: _on_grid(rng.standard_normal((LAYERS, *shape)) / shape[-2] ** 0.5, _WEIGHT_STEP)
        for name, (shape, _) in _weights(model).items()
    }
    x = rng.standard_normal((4, 64, WIDTH))
    unseen = {
        name: (np.full((LAYERS, *x.shape[:2], width), np.nan),) * 2
        for name, (width, _) in _PLACES.items()
    }
    return jax.tree.map(np.float32, (weights, x, unseen))


def _settle(x, seen):
    return _on_grid(jnp.where(abs(x - seen) <= _NOISE, seen, x), _VALUE_STEP)


@jax.custom_vjp
def _settled(x, seen):
    """Rounds x and its cotangent to a grid. Within float32's noise of `seen`, they round alike.

    `seen` is that pair as one device had it. Its gradient is the pair as this run has it.
    """
    return _settle(x, seen[0])


_settled.defvjp(
    lambda x, seen: (_settle(x, seen[0]), (x, seen[1])),
    lambda kept, dx: (_settle(dx, kept[1]), (kept[0], dx)),
)


def _normalize(x):
    return x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True))


def _attend(q, k, v):
    shape = q.shape
    q, k, v = (x.reshape(*shape[:2], -1, HEAD) for x in (q, k, v))
    scores = jnp.einsum("bshd,bthd->bhst", q, k) / HEAD**0.5
    shares = jax.nn.softmax(jnp.where(np.tri(shape[1], dtype=bool), scores, -jnp.inf))
    return jnp.einsum("bhst,bthd->bshd", shares, v).reshape(shape)


def _layer(kind, x, own):
    (w, seen), manual, recipe = own, kind == "Manual", {"recipe": "mxfp8"}
    summed = recipe | ({"out_sharding": TOKENS} if kind == "Explicit" else {})
    total = functools.partial(lax.psum, axis_name="model") if manual else lambda x: x

    def settled(name, value):
        return _settled(value, seen[name])

    qkv = jaxmma.linear(settled("x", _normalize(x)), (w["q"], w["k"], w["v"]), **recipe)
    attended = settled("attended", _attend(*map(settled, "qkv", qkv)))
    x += settled("o", total(jaxmma.linear(attended, w["o"], **summed)))
    h, weights = settled("h", _normalize(x)), (w["gate"], w["up"], w["down"])
    if "router" in w:
        logits, ids = lax.top_k(h @ w["router"], TOP_K)
        shares = settled("shares", jax.nn.softmax(logits))
        h, ids, shares = (each.reshape(-1, each.shape[2]) for each in (h, ids, shares))
        first = lax.axis_index("model") * len(w["up"]) if manual else None
        out = jaxmma.moe(h, *weights, ids, shares, group_offset=first, **recipe)
    else:
        out = jaxmma.mlp(h, *weights, **summed)
    return x + settled("down", total(out).reshape(x.shape)), None


def _run(model, kind, *arguments):
    """The output and the gradients of the weights and the input; and what `_settled` saw."""
    specs = specs_of(model)

    def forward(weights, x, seen):
        if kind == "Manual":
            weights = {
                name: lax.all_gather(w, "data", axis=specs[0][name].index("data"), tiled=True)
                for name, w in weights.items()
            }
        return lax.scan(functools.partial(_layer, kind), x, (weights, seen))[0]

    mapped = jax.shard_map(in_specs=specs, out_specs=TOKENS) if kind == "Manual" else lambda f: f
    out, pull_back = jax.vjp(mapped(forward), *arguments)
    *gradients, seen = pull_back(out)
    return (out, *gradients), seen


def step(model, kind):
    """The output, and the gradients of the weights and the input. `kind` is a type of mesh axis."""
    return lambda *arguments: _run(model, kind, *arguments)[0]


@functools.cache
def draws(model):
    """Pairs of the arguments of `step` and one device's results, in NumPy."""
    run, pairs = jax.jit(functools.partial(_run, model, None)), []
    for seed in range(_DRAWS):
        weights, x, unseen = _draw(model, seed)
        results, seen = jax.device_get(run(weights, x, unseen))
        pairs.append(((weights, x, seen), results))
    return pairs


def assert_shards_match(results, expected, bound=LOOSE):
    for result, whole in zip(*map(jax.tree.leaves, (results, expected)), strict=True):
        assert result.dtype == whole.dtype
        for shard in result.addressable_shards:
            assert_close(shard.data, np.float64(whole)[shard.index], bound)
