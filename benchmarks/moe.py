"""Contenders for a routed layer of SwiGLU experts: sorting, gathering and combining included."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxmma
from benchmarks import pallas
from benchmarks.data import Matrix, compiled, once
from benchmarks.harness import TURN_SECONDS, Contender, Loader, Program
from benchmarks.products import BASELINE
from benchmarks.training import peak_bytes

Experts = Sequence[Any]  # Gate, up and down; or the first two joined, and down.
Layer = Callable[[jax.Array, Experts, jax.Array, jax.Array], jax.Array]
Multiply = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]

_MOST_CALLS = 16
_CHECKED_TOKENS = 16
_LONG_TURN = 0.3  # Seconds. At its power limit, the card takes a tenth of one to settle its clock.
# How far rounding takes a layer and its gradients from float32's, with room to spare.
_TOLERANCE, _RECIPE_TOLERANCE = 0.02, 0.12


class Job(NamedTuple):
    tokens: int
    experts: int
    top_k: int
    width: int
    hidden: int
    trains: bool = False

    @property
    def rows(self) -> int:
        return self.tokens * self.top_k

    @property
    def splits_evenly(self) -> bool:
        return self.rows % self.experts == 0

    @property
    def calls(self) -> int:
        """In one program: enough to outlast its launch."""
        return 1 if self.trains else min(math.ceil(8192 / self.rows), _MOST_CALLS)

    def matrices(self, format: str | None) -> list[Matrix]:
        shapes = [(self.width, self.hidden)] * 2 + [(self.hidden, self.width)]
        return [Matrix((self.experts, *shape), format, -2) for shape in shapes]


@dataclasses.dataclass(frozen=True)
class Row:
    """A way to run the layer.

    Attributes:
      format: That of the stored experts; None is bfloat16.
      multiply: The grouped product of a layer in plain JAX. None runs `jaxmma.moe`.
      joined: Whether gate and up are one matrix.
    """

    name: str
    format: str | None = None
    recipe: str | None = None
    multiply: Multiply | None = None
    joined: bool = False

    @property
    def layer(self) -> Layer:
        if self.multiply is not None:
            return functools.partial(_plain_layer, self.multiply)
        return lambda x, experts, ids, weights: jaxmma.moe(
            x, experts[0], experts[1], experts[2], ids, weights, recipe=self.recipe
        )


def _evenly_split(rows: jax.Array, w: jax.Array, _: jax.Array) -> jax.Array:
    return lax.batch_matmul(rows.reshape(len(w), -1, rows.shape[1]), w).reshape(len(rows), -1)


BASELINES = (
    Row(BASELINE, multiply=_evenly_split),
    Row(f"{BASELINE}, joined", multiply=_evenly_split, joined=True),
)
PALLAS = Row(pallas.NAME, multiply=pallas.ragged_dot, joined=True)
_NO_RECIPE = Row("moe, no recipe")
SERVING_ROWS = {
    "w4a16": Row("W4A16: mxfp4", "mxfp4"),
    "w4a8": Row("W4A8: mxfp4, recipe fp8", "mxfp4", "fp8"),
    "w4a8-mx": Row("W4A8: mxfp4, recipe mxfp8", "mxfp4", "mxfp8"),
    "w8a8": Row("W8A8: fp8_128x128, recipe fp8", "fp8_128x128", "fp8"),
    "no-recipe": _NO_RECIPE,
}
TRAINING_ROWS = {
    **{name: Row(name, recipe=name) for name in ("fp8", "fp8_fast", "fp8_row", "mxfp8")},
    "no-recipe": _NO_RECIPE,
}


@jax.custom_vjp
def _permute(x: jax.Array, order: jax.Array, inverse: jax.Array) -> jax.Array:
    """Copies each row of x to the places in its row of `inverse`. Its gradient is a gather too."""
    return x[order // inverse.shape[1]]


_permute.defvjp(
    lambda x, order, inverse: (_permute(x, order, inverse), inverse),
    lambda inverse, dy: (dy[inverse].sum(1), None, None),
)


def _plain_layer(
    multiply: Multiply, x: jax.Array, experts: Experts, ids: jax.Array, weights: jax.Array
) -> jax.Array:
    order = jnp.argsort(ids.ravel())
    inverse = jnp.argsort(order)
    sizes = jnp.sum(ids.ravel() == jnp.arange(len(experts[0]))[:, None], 1, jnp.int32)
    rows = _permute(x, order, inverse.reshape(ids.shape))
    halves = [multiply(rows, w, sizes) for w in experts[:-1]]
    gate, up = halves if len(halves) == 2 else jnp.split(halves[0], 2, axis=1)
    out = _permute(multiply(jax.nn.silu(gate) * up, experts[-1], sizes), inverse, order[:, None])
    return (out.reshape(*ids.shape, -1) * weights.astype(x.dtype)[..., None]).sum(1)


class _Inputs(NamedTuple):
    x: Any
    ids: Any
    weights: Any
    dy: Any


def _routing(job: Job, even: bool) -> list[tuple[np.ndarray[Any, Any], ...]]:
    """Each call's ids and weights. Lone tokens take the experts in turn, so that L2 holds none."""
    rng, shape = np.random.default_rng(0), (job.calls, job.tokens, job.top_k)
    ids: np.ndarray[Any, Any]
    if even:
        ids = rng.permuted(np.tile(np.arange(job.rows) % job.experts, (job.calls, 1)), axis=1)
    elif job.tokens == 1:
        ids = np.resize(rng.permutation(job.experts), shape)
    else:
        ids = rng.random((*shape[:2], job.experts)).argsort()[..., : job.top_k]
    weights = rng.dirichlet(np.ones(job.top_k), shape[:2]).astype(np.float32)
    return list(zip(ids.reshape(shape).astype(np.int32), weights, strict=True))


def _results(layer: Layer, experts: Experts, inputs: _Inputs) -> tuple[Any, ...]:
    """The output and, given dy, the gradients of x, of the routing's weights and of the experts."""
    x, ids, weights, dy = inputs
    if dy is None:
        return (layer(x, experts, ids, weights),)
    y, pull_back = jax.vjp(lambda x, w, experts: layer(x, experts, ids, w), x, weights, experts)
    y, dy = lax.optimization_barrier((y, dy))  # In a model, dy waits for y.
    return y, *pull_back(dy)


def _program(layer: Layer, experts: Experts, calls: Sequence[_Inputs]) -> list[Any]:
    @jax.jit
    def step(experts: Experts, calls: Sequence[_Inputs], inputs: _Inputs) -> Any:
        # The calls run in turn, and share no pass over the experts.
        return lax.optimization_barrier((experts, calls, _results(layer, experts, inputs)))

    found = []
    for index in range(len(calls)):
        experts, calls, results = step(experts, calls, calls[index])
        found.append(results)
    return found


def _abstract(job: Job, row: Row) -> tuple[Experts, list[_Inputs]]:
    experts = [matrix.abstract for matrix in job.matrices(row.format)]
    if row.joined:
        experts = [Matrix((job.experts, job.width, 2 * job.hidden)).abstract, experts[2]]
    x = Matrix((job.tokens, job.width)).abstract
    ids, weights = (jax.ShapeDtypeStruct((job.tokens, job.top_k), t) for t in ("int32", "f4"))
    return experts, [_Inputs(x, ids, weights, x if job.trains else None)] * job.calls


def traced(job: Job, row: Row) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """The function that is timed, and its abstract arguments."""
    return functools.partial(_program, row.layer), _abstract(job, row)


@once
def _compiled(job: Job, row: Row) -> tuple[Any, str | None]:
    function, abstract = traced(job, row)
    lowered = jax.jit(function).lower(*abstract)
    kernels = re.findall(r"@jaxmma_(\w+)_(?:grouped|layer)", lowered.as_text())
    return lowered.compile(), ", ".join(dict.fromkeys(kernels)) or None


def contender(job: Job, row: Row) -> Contender:
    matrices, tokens = job.matrices(row.format), Matrix((job.tokens, job.width))

    def compile() -> Loader:
        run, kernel = _compiled(job, row)
        samplers, draw = [matrix.sampler() for matrix in matrices], tokens.sampler()
        error = _checker(job, row.format)

        def load() -> Program:
            stored = [sample(seed) for seed, sample in enumerate(samplers)]
            experts = [jnp.concatenate(stored[:2], 2), stored[2]] if row.joined else stored
            calls = [
                # At this scale, the gate's inputs have unit variance.
                _Inputs(draw(4 + i) / job.width**0.5, ids, weights, draw(3) if job.trains else None)
                for i, (ids, weights) in enumerate(jax.device_put(_routing(job, row in BASELINES)))
            ]
            return Program(
                job.calls,
                lambda: run(experts, calls),
                jax.block_until_ready,
                lambda found: error(found[-1], stored, calls[-1]),
                kernel,
                peak_bytes(run) if job.trains else None,
            )

        return load

    passes, used = 3 if job.trains else 1, min(job.rows / job.experts, 1)
    return Contender(
        row.name,
        compile,
        _RECIPE_TOLERANCE if row.recipe else _TOLERANCE,
        passes * 6 * job.rows * job.width * job.hidden,
        int(passes * (used * sum(matrix.nbytes for matrix in matrices) + 2 * tokens.nbytes)),
        _LONG_TURN if job.calls == 1 else TURN_SECONDS,
    )


def _dense_layer(x: jax.Array, experts: Experts, ids: jax.Array, weights: jax.Array) -> jax.Array:
    """Every expert runs on every token."""
    gate, up, down = experts
    shares = jnp.where(ids == jnp.arange(len(up))[:, None, None], weights, 0).sum(2)
    results: jax.Array = (jax.nn.silu(x @ gate) * (x @ up)) @ down
    return (results * shares[..., None]).sum(0)


@once
def _reference(job: Job) -> Callable[..., Any]:
    """For so many tokens and experts, in float32."""
    experts, (inputs, *_) = jax.tree.map(
        lambda x: x.update(dtype=np.float32) if x.dtype == jnp.bfloat16 else x,
        _abstract(job, _NO_RECIPE),
    )
    lowered = jax.jit(functools.partial(_results, _dense_layer)).lower(experts, inputs)
    return lowered.compile({"xla_gpu_autotune_level": 0})


def _checker(job: Job, format: str | None) -> Callable[..., float]:
    """Checks the first tokens' rows and, in training, the first expert's gradient of `down`."""
    count = min(job.tokens, _CHECKED_TOKENS)
    few_tokens = _reference(job._replace(tokens=count))
    one_expert = _reference(job._replace(experts=1)) if job.trains else None
    decoders = [matrix.decoder() for matrix in job.matrices(format)]
    first = _first_expert(job) if job.trains else None

    def error(results: Sequence[Any], stored: Experts, inputs: _Inputs) -> float:
        experts = [decode(w) for decode, w in zip(decoders, stored, strict=True)]
        inputs = jax.tree.map(_on_host, inputs)
        expected = few_tokens(experts, jax.tree.map(lambda x: x[:count], inputs))
        pairs = [(_on_host(a)[:count], b) for a, b in zip(results[:3], expected, strict=False)]
        if one_expert and first:
            *experts, gradient = first([*experts, results[3][-1]])
            pairs.append((_on_host(gradient), one_expert(experts, inputs)[3][-1]))
        return float(
            np.max([np.linalg.norm(a - np.asarray(b)) / np.linalg.norm(b) for a, b in pairs])
        )

    return error


@once
def _first_expert(job: Job) -> Callable[..., Any]:
    stored = [matrix.abstract for matrix in job.matrices(None)]
    decoded = [w.update(dtype=np.float32) for w in stored]
    return compiled(lambda arrays: [x[:1] for x in arrays], [*decoded, stored[2]])


def _on_host(x: jax.Array) -> np.ndarray[Any, Any]:
    return np.asarray(x, np.float32 if x.dtype == jnp.bfloat16 else None)
