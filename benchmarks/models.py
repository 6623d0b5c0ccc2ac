"""Contenders that serve or train a few Llama layers. A call is one layer.

The weights are made once for all token counts. Each result is checked against the plain bfloat16
layers, run on the values that the contender's weights hold.
"""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxmma
from benchmarks import llama, serving
from benchmarks.data import Matrix, once
from benchmarks.harness import Contender, Loader, Program
from benchmarks.llama import Context, Size, Weights
from benchmarks.products import BASELINE
from benchmarks.training import peak_bytes

SERVED_LAYERS, TRAINED_LAYERS = 6, 2
MOST_DECODED = 64  # Up to this many tokens, each belongs to a sequence of its own.
LONGEST_SEQUENCE = 2048
_GAINS = ("attention_gain", "mlp_gain")
_NOISE_LENGTH = 2**22 - 3  # A prime, so that no two rows of an input are equal.
# How far rounding takes these layers from the reference, with room to spare.
_TOLERANCE, _RECIPE_TOLERANCE = 0.05, 0.3
_SERVING_TURN, _TRAINING_TURN = 0.025, 0.1  # Seconds.


@dataclasses.dataclass(frozen=True)
class Storage:
    """How the weights are held. A `format` of None is bfloat16."""

    format: str | None = None
    hadamard: bool = False
    joined: bool = False


@dataclasses.dataclass(frozen=True)
class Row:
    """A way to run the layer: with `linear` and `mlp`, or plainly written under `autocast`."""

    name: str
    storage: Storage = Storage()
    recipe: str | None = None
    autocast: bool = False

    @property
    def is_baseline(self) -> bool:
        return self.storage.format is None and self.recipe is None

    def layer(self) -> llama.Layer:
        """It is jitted, so that one trace serves every layer."""
        if self.autocast:
            return jaxmma.autocast(llama.plain, self.recipe)
        if self.is_baseline:
            return jax.jit(llama.joined if self.storage.joined else llama.plain)
        return jax.jit(functools.partial(llama.fused, recipe=self.recipe))


SEPARATE = Row(BASELINE)
JOINED = Row(f"{BASELINE}, joined", Storage(joined=True))
BASELINES = (SEPARATE, JOINED)
SERVING_ROWS = {
    key: Row(f"{row.bits}: {row.name}", Storage(row.weights), row.recipe)
    for key, row in serving.ROWS.items()
    if row.capability is None
} | {
    "w4a16-autocast": Row("W4A16: mxfp4, autocast", Storage("mxfp4"), autocast=True),
    "w4a16-hadamard": Row("W4A16: mxfp4, hadamard", Storage("mxfp4", hadamard=True)),
    "w4a8-hadamard": Row(
        "W4A8: mxfp4, recipe fp8, hadamard", Storage("mxfp4", hadamard=True), "fp8"
    ),
}
TRAINING_ROWS = {
    **{name: Row(name, recipe=name) for name in ("fp8_fast", "mxfp8", "fp8", "fp8_row")},
    "fp8_fast-autocast": Row("fp8_fast, autocast", recipe="fp8_fast", autocast=True),
}


@dataclasses.dataclass(frozen=True)
class Job:
    """What the contenders of a race do. Training finds the output and every gradient."""

    tokens: int
    size: Size
    trains: bool = False

    @property
    def layers(self) -> int:
        return TRAINED_LAYERS if self.trains else SERVED_LAYERS

    @property
    def length(self) -> int:
        """That of each sequence."""
        if self.tokens <= MOST_DECODED and not self.trains:
            return 1
        return max(n for n in range(1, LONGEST_SEQUENCE + 1) if self.tokens % n == 0)

    @property
    def abstract(self) -> tuple[Any, Any, list[Context]]:
        """The input, the output's cotangent if it trains, and each layer's context."""
        sequences = self.tokens // self.length
        x = Matrix((sequences, self.length, self.size.width)).abstract
        rope = jax.ShapeDtypeStruct((2, self.length, 2, llama.HEAD_SIZE // 2), jnp.float32)
        keys = Matrix((sequences, self.size.kv_heads, llama.CACHE_LENGTH, llama.HEAD_SIZE)).abstract
        context = Context(rope, (keys, keys) if self.length == 1 else None)
        return x, x if self.trains else None, [context] * self.layers


def contender(job: Job, row: Row) -> Contender:
    def compile() -> Loader:
        run, weights = executable(job, row), _stored(job.size, row.storage)
        check = _checker(job, row.storage)
        handlers = sorted({*re.findall(r'custom_call_target="jaxmma_(\w+)"', run.as_text())})

        def load() -> Program:
            layers = list(map(weights, range(job.layers)))
            arguments = jax.block_until_ready(jax.tree.leaves((layers, _inputs(job))))
            return Program(
                job.layers,
                lambda: run(*arguments),
                jax.block_until_ready,
                check,
                None if row.is_baseline else ", ".join(handlers) or "xla",
                peak_bytes(run) if job.trains else None,
            )

        return load

    # Attention is left out of both counts.
    passes, format = 3 if job.trains else 1, row.storage.format
    stored = sum(Matrix(shape, format, 0).nbytes for shape in job.size.matrices.values())
    return Contender(
        row.name,
        compile,
        _RECIPE_TOLERANCE if row.recipe else _TOLERANCE,
        2 * passes * job.tokens * job.size.parameters,
        passes * stored,
        _TRAINING_TURN if job.trains else _SERVING_TURN,
    )


def program(job: Job, row: Row) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """The function that is timed, and its abstract arguments."""
    layer = row.layer()

    def run(weights: list[Weights], x: jax.Array, dy: Any, contexts: list[Context]) -> Any:
        def forward(weights: list[Weights], x: jax.Array) -> jax.Array:
            for own, context in zip(weights, contexts, strict=True):
                x = layer(own, x, context)
            return x

        if not job.trains:
            return forward(weights, x)
        y, pull_back = jax.vjp(forward, weights, x)
        return y, *pull_back(dy)

    return run, ([_abstract(job.size, row.storage)] * job.layers, *job.abstract)


@once
def executable(job: Job, row: Row) -> Any:
    """It takes the arguments' leaves. At one token, flattening them would outlast the layers."""
    run, abstract = program(job, row)
    leaves, tree = jax.tree.flatten(abstract)
    return jax.jit(lambda *leaves: run(*jax.tree.unflatten(tree, leaves))).lower(*leaves).compile()


def _untuned(function: Callable[..., Any], *abstract: Any) -> Callable[..., Any]:
    """Compiles a function that is not timed, as quickly as XLA can."""
    return jax.jit(function).lower(*abstract).compile({"xla_gpu_autotune_level": 0})


def _convert(storage: Storage, weights: Weights) -> Weights:
    def quantized(w: jax.Array, format: str) -> Any:
        if not storage.hadamard:
            return jaxmma.quantize(w, format, 0)
        return jaxmma.quantize_weights(
            lambda w, x: x @ w, w, w.T, format=format, hadamard=True, progress=False
        )

    if storage.format is None:
        return llama.join(weights) if storage.joined else weights
    return {name: w if w.ndim == 1 else quantized(w, storage.format) for name, w in weights.items()}


def _decode(weights: Weights) -> Weights:
    return {n: w if w.ndim == 1 else jaxmma.dequantize(w, jnp.bfloat16) for n, w in weights.items()}


@once
def _abstract(size: Size, storage: Storage) -> Weights:
    shapes = size.matrices | dict.fromkeys(_GAINS, (size.width,))
    plain = {name: Matrix(shape).abstract for name, shape in shapes.items()}
    abstract: Weights = jax.eval_shape(functools.partial(_convert, storage), plain)
    return abstract


@once
def _converter(size: Size, storage: Storage) -> Callable[..., Any]:
    return _untuned(functools.partial(_convert, storage), _abstract(size, Storage()))


@once
def _decoder(size: Size, storage: Storage) -> Callable[..., Any]:
    return _untuned(_decode, _abstract(size, storage))


@once
def _stored(size: Size, storage: Storage) -> Callable[[int], Weights]:
    """Compiles the function from a layer's number to its weights, which are kept."""
    if storage != Storage():
        convert, plain = _converter(size, storage), _stored(size, Storage())
        return once(lambda index: convert(plain(index)))

    def cut(noise: list[jax.Array]) -> Weights:
        matrices = {
            name: x.ravel()[: k * n].reshape(k, n) * k**-0.5
            for (name, (k, n)), x in zip(size.matrices.items(), noise, strict=True)
        }
        return matrices | {name: 1 + noise[-1][i] / 8 for i, name in enumerate(_GAINS)}

    # A generator is slow to compile, so one shape of noise serves all the matrices.
    largest, count = Matrix((max(size.width, size.hidden), size.width)), len(size.matrices)
    draw, arrange = largest.sampler(), _untuned(cut, [largest.abstract] * count)
    return once(lambda index: arrange([draw(count * index + i) for i in range(count)]))


@once
def _noise() -> np.ndarray[Any, Any]:
    return np.random.default_rng(0).standard_normal(_NOISE_LENGTH, np.float32).astype(jnp.bfloat16)


@once
def _inputs(job: Job) -> Any:
    """They come from the host, so that a token count compiles nothing for them."""
    rng = np.random.default_rng(1)

    def draw(like: jax.ShapeDtypeStruct) -> Any:
        noise = np.roll(_noise(), rng.integers(_NOISE_LENGTH))
        return jax.device_put(np.resize(noise, like.shape))

    half, first = llama.HEAD_SIZE // 2, llama.CACHE_LENGTH - 1 if job.length == 1 else 0
    angles = np.outer(first + np.arange(job.length), 500_000 ** (-np.arange(half) / half))
    cos, sin = np.cos(angles), np.sin(angles)
    rope = jax.device_put(np.array([[cos, cos], [-sin, sin]], np.float32).swapaxes(1, 2))
    x, dy, contexts = job.abstract
    x, dy, caches = jax.tree.map(draw, (x, dy, [context.cache for context in contexts]))
    return x, dy, [Context(rope, cache) for cache in caches]


@once
def _checker(job: Job, storage: Storage) -> Callable[[Any], float]:
    """Compiles the function from a result to the worst relative error among its arrays."""
    distance = _distance(job, job.trains and storage.joined)
    decode = _decoder(job.size, storage) if storage.format else None
    weights = _stored(job.size, storage if storage.format else Storage())
    reference = executable(job, SEPARATE)

    def error(result: Any) -> float:
        stored = map(weights, range(job.layers))
        values = list(stored if decode is None else map(decode, stored))
        return float(np.max(distance(result, reference(*jax.tree.leaves((values, _inputs(job)))))))

    return error


@once
def _distance(job: Job, joined: bool) -> Callable[..., Any]:
    def distance(found: Any, expected: Any) -> list[jax.Array]:
        if joined:
            y, gradients, dx = expected
            expected = y, list(map(llama.join, gradients)), dx
        pairs = zip(*map(jax.tree.leaves, (found, expected)), strict=True)
        wide = ((a.astype(jnp.float32), b.astype(jnp.float32)) for a, b in pairs)
        return [jnp.linalg.norm(a - b) / jnp.linalg.norm(b) for a, b in wide]

    def result(storage: Storage) -> Any:
        x = job.abstract[0]
        return (x, [_abstract(job.size, storage)] * job.layers, x) if job.trains else x

    return _untuned(distance, result(Storage(joined=joined)), result(Storage()))
