"""Trains a two-layer network in MXFP8 with FSDP and tensor parallelism. Needs no GPU.

It uses every device, or eight simulated ones on a CPU.
"""

import jax
import jax.numpy as jnp
from jax import P

import jaxmma

jax.config.update("jax_num_cpu_devices", 8)

model = 2 if jax.device_count() % 2 == 0 else 1
data = jax.device_count() // model
jax.set_mesh(jax.make_mesh((data, model), ("data", "model")))

# Each device needs whole blocks of 32 along every axis that is split, the tokens included.
BATCH, SEQUENCE, WIDTH, HIDDEN = 2 * data, 64, 32 * data, 256
TOKENS = P("data", None, None)
Weights = dict[str, jax.Array]


def initial(key: jax.Array, shape: tuple[int, int], spec: P) -> jax.Array:
    weights: jax.Array = jax.random.normal(key, shape, out_sharding=spec) / shape[0] ** 0.5
    return weights


def loss(weights: Weights, x: jax.Array) -> jax.Array:
    # Devices quantize their own shards of a weight, and gather the bytes along "data".
    hidden = jaxmma.scaled_dot(x, weights["up"], recipe="mxfp8")  # Split along "model".
    y = jaxmma.scaled_dot(jax.nn.gelu(hidden), weights["down"], recipe="mxfp8", out_sharding=TOKENS)
    return jnp.mean(jnp.square(y - jnp.sin(x)))


@jax.jit
def step(weights: Weights, key: jax.Array) -> tuple[Weights, jax.Array]:
    x = jax.random.normal(key, (BATCH, SEQUENCE, WIDTH), out_sharding=TOKENS)
    value, gradients = jax.value_and_grad(loss)(weights, x)
    return jax.tree.map(lambda w, g: w - WIDTH / 20 * g, weights, gradients), value


up_key, down_key, *batch_keys = jax.random.split(jax.random.key(0), 2 + 41)
weights = {
    "up": initial(up_key, (WIDTH, HIDDEN), P("data", "model")),
    "down": initial(down_key, (HIDDEN, WIDTH), P("model", "data")),
}
for number, key in enumerate(batch_keys):
    weights, value = step(weights, key)
    if number % 10 == 0:
        print(f"step {number:2}: loss {value:.3f}")
print({name: str(jax.typeof(w)) for name, w in weights.items()})
