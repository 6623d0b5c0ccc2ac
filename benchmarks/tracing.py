"""The CPU time to trace a Llama of 32 layers under `autocast`, beside that without it.

python -m benchmarks.tracing
"""

import argparse
import functools
import gc
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxmma
from benchmarks import llama

SIZE, LAYERS, TOKENS = llama.Size(4096, 14336), 32, 2048
WAYS = "plain", "autocast", "by hand"
STACKS = "unrolled", "unrolled, checkpoint", "scan", "scan, checkpoint"

# CPython allocates its stack in chunks, and frees one at each return across its edge. Where the
# edges fall moves a trace's time by up to 40%, so the rounds start at depths all across a chunk.
_FRAMES_IN_A_CHUNK = 160


class Use(NamedTuple):
    """`differentiated` numbers the argument whose gradient is taken, if there is one."""

    recipe: str | None
    format: str | None
    differentiated: int | None


USES = {
    "recipe": Use("mxfp8", None, None),
    "recipe, grad": Use("mxfp8", None, 0),
    "stored": Use(None, "nvfp4", None),
    "stored, grad": Use(None, "nvfp4", 1),
}


def model(stack: str, body: llama.Layer = llama.plain) -> Callable[..., jax.Array]:
    """A new function each time, so that JAX has no trace of it or of its layer."""

    def layer(w: llama.Weights, x: jax.Array, rope: jax.Array) -> jax.Array:
        return body(w, x, llama.Context(rope, None))

    block = jax.checkpoint(layer) if "checkpoint" in stack else layer

    def loss(weights: Any, x: jax.Array, rope: jax.Array) -> jax.Array:
        if "scan" in stack:
            x, _ = lax.scan(lambda x, w: (block(w, x, rope), None), x, weights)
        else:
            for w in weights:
                x = block(w, x, rope)
        return jnp.square(x.astype(jnp.float32)).mean()

    return loss


def arguments(stack: str, format: str | None, layers: int = LAYERS) -> tuple[Any, ...]:
    """Abstract ones, with the weights stored in a format if one is given."""
    leading = (layers,) if "scan" in stack else ()
    shapes = SIZE.matrices | dict.fromkeys(("attention_gain", "mlp_gain"), (SIZE.width,))
    one = {name: jax.ShapeDtypeStruct(leading + s, jnp.bfloat16) for name, s in shapes.items()}
    weights = one if leading else [one] * layers
    x = jax.ShapeDtypeStruct((1, TOKENS, SIZE.width), jnp.bfloat16)
    rope = jax.ShapeDtypeStruct((2, TOKENS, 2, llama.HEAD_SIZE // 2), jnp.float32)
    if format is not None:
        store = functools.partial(jaxmma.quantize_weights, model(stack), format=format)
        weights = jax.eval_shape(store, weights, x, rope)
    return weights, x, rope


def trace(stack: str, use: Use, args: tuple[Any, ...], way: str) -> Any:
    fn = model(stack)
    if way == "autocast":
        fn = jaxmma.autocast(fn, use.recipe)
    elif way == "by hand":
        fn = model(stack, functools.partial(llama.fused, recipe=use.recipe))
    if use.differentiated is not None:
        return jax.jit(jax.grad(fn, use.differentiated)).trace(*args)
    return jax.jit(fn).trace(*args)


def _at_depth(frames: int, work: Callable[[], object]) -> object:
    return _at_depth(frames - 1, work) if frames else work()


def _seconds(work: Callable[[], object], depth: int) -> Iterator[float]:
    """With JAX's caches empty, and then with what that run left in them."""
    jax.clear_caches()
    for _ in range(2):
        gc.collect()
        start = time.process_time()
        _at_depth(depth, work)
        yield time.process_time() - start


def _cells(stack: str, use: Use, rounds: int) -> Iterator[str]:
    """Cold and then warm: the plain model's milliseconds, and the others' ratios to them."""
    floats, stored = arguments(stack, None), arguments(stack, use.format)
    works = [
        functools.partial(trace, stack, use, floats if way == "plain" else stored, way)
        for way in WAYS
    ]
    depths = (_FRAMES_IN_A_CHUNK * i // rounds for i in range(rounds))
    times = np.mean([[list(_seconds(work, depth)) for work in works] for depth in depths], 0)
    for plain, *others in times.T:
        yield f"{1e3 * plain:.0f}"
        yield from (f"{other / plain:.2f}" for other in others)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=16)
    parser.add_argument("--stack", nargs="+", choices=STACKS, default=STACKS)
    options = parser.parse_args()
    headings = ["layers", "weights", "cold, ms", *WAYS[1:], "warm, ms", *WAYS[1:]]
    print("|", " | ".join(headings), "|\n" + "|---" * len(headings) + "|")
    for stack in options.stack:
        for name, use in USES.items():
            cells = stack, name, *_cells(stack, use, options.rounds)
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
