"""Training steps of Llama-8B layers on a mesh, and what XLA's GPU compiler makes of them.

Attention is left out: it is the same in every format, and sends nothing when heads are split.
"""

import dataclasses
import functools
import math
import re
from typing import Any

import jax
import jax.numpy as jnp
from jax import P

import jaxmma
from benchmarks import topology
from benchmarks.collectives import Collective, collectives
from benchmarks.llama import HEAD_SIZE, Size, Weights, normalize

SIZE = Size(4096, 14336)
LAYERS, TOKENS = 2, 4096  # The tokens are those of each device along "data".
_POLICY = jaxmma.scaled_dots_saveable(jax.checkpoint_policies.dots_saveable)
_TOKENS = P("data", None, None)


@dataclasses.dataclass(frozen=True)
class Cost:
    """One device's part of a step. Sizes are in bytes, and a loop's body counts once."""

    collectives: list[Collective]
    copied: int
    temporary: int

    @staticmethod
    def of(executable: Any) -> "Cost":
        text = executable.as_text()
        copies = re.findall(r"= [a-z]+(\d+)\[([\d,]+)\]\S* (?:transpose|copy)\(", text)
        copied = sum(int(bits) * math.prod(map(int, shape.split(","))) for bits, shape in copies)
        return Cost(collectives(text), copied // 8, executable.memory_analysis().temp_size_in_bytes)

    def sent(self, kind: str | None = None) -> float:
        return sum(each.sent for each in self.collectives if kind in (None, each.kind))

    def count(self, kind: str) -> int:
        return sum(each.kind == kind for each in self.collectives)


def layer(w: Weights, x: jax.Array, recipe: str | None = None) -> jax.Array:
    """Without a recipe, its products are `lax.dot_general`."""
    projected = jaxmma.linear(normalize(x), (w["q"], w["k"], w["v"]), recipe=recipe)
    q, k, v = (each.reshape(*x.shape[:2], SIZE.kv_heads, -1, HEAD_SIZE) for each in projected)
    mixed = (jnp.tanh(q * k) * v).reshape(x.shape)
    x += jaxmma.linear(mixed, w["o"], recipe=recipe, out_sharding=_TOKENS)
    weights = w["gate"], w["up"], w["down"]
    return jaxmma.mlp(normalize(x), *weights, residual=x, recipe=recipe, out_sharding=_TOKENS)


def _bfloat16(shape: tuple[int, ...], spec: P) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=spec)


def step(
    kind: str,
    shape: tuple[int, int],
    recipe: str | None,
    *,
    checkpoint: bool = True,
    autocast: bool = False,
    layers: int = LAYERS,
) -> Cost:
    """Every gradient, with FSDP along "data" and tensor parallelism along "model".

    With `checkpoint`, each layer saves its products, and gathers its weights again for the
    backward pass.
    """
    block: Any = functools.partial(layer, recipe=recipe)
    block = jaxmma.autocast(layer, recipe) if autocast else block
    block = jax.checkpoint(block, policy=_POLICY) if checkpoint else block

    def loss(weights: list[Weights], x: jax.Array) -> jax.Array:
        for w in weights:
            x = block(w, x)
        return jnp.square(x.astype(jnp.float32)).sum()

    with jax.set_mesh(topology.mesh(kind, shape)):
        weights = {
            name: _bfloat16(
                size, P("model", "data") if name in ("o", "down") else P("data", "model")
            )
            for name, size in SIZE.matrices.items()
        }
        args = [weights] * layers, _bfloat16((shape[0], TOKENS, SIZE.width), _TOKENS)
        shardings = jax.tree.map(lambda x: x.sharding, args)
        return Cost.of(topology.compiled(jax.grad(loss, (0, 1)), *args, out_shardings=shardings))
