"""A Llama layer, written three ways around the same norms, RoPE and attention."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

import jaxmma
from benchmarks import machine

HEAD_SIZE = 128
CACHE_LENGTH = 16
_QUERIES_PER_KEY = 4

Weights = dict[str, Any]  # Matrices are [K, N]. The norms' gains are vectors.


@dataclasses.dataclass(frozen=True)
class Size:
    """`width` is a multiple of `HEAD_SIZE`, and `hidden` is the SwiGLU's."""

    width: int
    hidden: int

    @property
    def kv_heads(self) -> int:
        heads = self.width // HEAD_SIZE
        return heads // math.gcd(heads, _QUERIES_PER_KEY)

    @property
    def matrices(self) -> dict[str, tuple[int, int]]:
        width, hidden, kv = self.width, self.hidden, self.kv_heads * HEAD_SIZE
        columns = {"q": width, "k": kv, "v": kv, "o": width, "gate": hidden, "up": hidden}
        return {name: (width, n) for name, n in columns.items()} | {"down": (hidden, width)}

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.matrices.values()))


class Context(NamedTuple):
    """What attention reads besides the layer's input, which is [sequences, length, width].

    Attributes:
      rope: [2, length, 2, HEAD_SIZE / 2]: the cosines, and the sines with each half's sign.
      cache: When each sequence decodes one token, its keys and values, each of shape
        [sequences, kv heads, CACHE_LENGTH, HEAD_SIZE].
    """

    rope: Any
    cache: tuple[Any, Any] | None


Layer = Callable[[Weights, jax.Array, Context], jax.Array]


def plain(w: Weights, x: jax.Array, context: Context) -> jax.Array:
    h = normalize(x, w["attention_gain"])
    x += _attend(h @ w["q"], h @ w["k"], h @ w["v"], context) @ w["o"]
    h = normalize(x, w["mlp_gain"])
    out: jax.Array = x + (jax.nn.silu(h @ w["gate"]) * (h @ w["up"])) @ w["down"]
    return out


def joined(w: Weights, x: jax.Array, context: Context) -> jax.Array:
    """Takes the weights that `join` returns."""
    width, columns = w["qkv"].shape
    qkv = normalize(x, w["attention_gain"]) @ w["qkv"]
    q, k, v = jnp.split(qkv, (width, (width + columns) // 2), -1)
    x += _attend(q, k, v, context) @ w["o"]
    gate, up = jnp.split(normalize(x, w["mlp_gain"]) @ w["gate_up"], 2, -1)
    out: jax.Array = x + (jax.nn.silu(gate) * up) @ w["down"]
    return out


def fused(w: Weights, x: jax.Array, context: Context, recipe: str | None = None) -> jax.Array:
    h = normalize(x, w["attention_gain"])
    q, k, v = jaxmma.linear(h, (w["q"], w["k"], w["v"]), recipe=recipe)
    x = jaxmma.linear(_attend(q, k, v, context), w["o"], residual=x, recipe=recipe)
    h = normalize(x, w["mlp_gain"])
    return jaxmma.mlp(h, w["gate"], w["up"], w["down"], residual=x, recipe=recipe)


def join(weights: Weights) -> Weights:
    """Makes one matrix of q, k and v, and one of gate and up."""
    rest = dict(weights)
    parts = {"qkv": ("q", "k", "v"), "gate_up": ("gate", "up")}
    return {name: jnp.hstack([rest.pop(p) for p in own]) for name, own in parts.items()} | rest


def normalize(x: jax.Array, gain: jax.Array | None = None) -> jax.Array:
    wide = x.astype(jnp.float32)
    unit = wide * lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + 1e-5)
    return (unit if gain is None else unit * gain).astype(x.dtype)


def _rope(x: jax.Array, table: jax.Array) -> jax.Array:
    """Of [sequences, length, heads, HEAD_SIZE]. XLA fuses a flip, where it might not a join."""
    halves = x.reshape(*x.shape[:-1], 2, -1)
    cos, sin = table[:, :, None]
    turned: jax.Array = halves * cos + jnp.flip(halves, -2) * sin
    return turned.reshape(x.shape).astype(x.dtype)


def _attend(q: jax.Array, k: jax.Array, v: jax.Array, context: Context) -> jax.Array:
    shape = q.shape
    q, k, v = (x.reshape(*shape[:2], -1, HEAD_SIZE) for x in (q, k, v))
    if context.cache is not None:
        # Turned together and apart from what follows, they take one launch at every token count.
        turned = lax.optimization_barrier(_rope(jnp.concatenate([q, k], 2), context.rope))
        q, k = jnp.split(turned, [q.shape[2]], 2)
        return _attend_to_cache(q, k, v, context.cache).reshape(shape)
    q, k = _rope(q, context.rope), _rope(k, context.rope)
    flash = machine.capability() >= 80
    mixed = jax.nn.dot_product_attention(
        q, k, v, is_causal=True, implementation="cudnn" if flash else "xla"
    )
    return mixed.reshape(shape)


def _attend_to_cache(q: jax.Array, k: jax.Array, v: jax.Array, cache: tuple[Any, Any]) -> jax.Array:
    """The new key and value stand in for the cache's last, and are not stored.

    Sums of products fuse with what is around them, where a dot is a launch of its own.
    """
    sequences, _, kv_heads, _ = k.shape
    is_new = jnp.arange(CACHE_LENGTH)[:, None] == CACHE_LENGTH - 1
    # The axes are the sequence, the kv head, its query, the position and the feature.
    queries = q.reshape(sequences, kv_heads, -1, 1, HEAD_SIZE).astype(jnp.float32)
    keys, values = (
        jnp.where(is_new, new.swapaxes(1, 2), old)[:, :, None]
        for new, old in zip((k, v), cache, strict=True)
    )
    shares = jax.nn.softmax((queries * keys).sum(-1) * HEAD_SIZE**-0.5)
    return (shares[..., None] * values).sum(-2).astype(q.dtype)
