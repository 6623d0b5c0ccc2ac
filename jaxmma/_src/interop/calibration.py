"""Runs a model on sample inputs, and rounds each matrix again for the inputs that it met."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxmma._src.core.array import QuantizedArray
from jaxmma._src.core.filters import selector
from jaxmma._src.core.progress import Progress
from jaxmma._src.core.weight import QuantizedWeight, WeightLayout, assemble_weight
from jaxmma._src.interop import tracing, views
from jaxmma._src.interop.gptq import Moments, gptq
from jaxmma._src.interop.products import Observation
from jaxmma._src.interop.rewrite import Rewrite
from jaxmma._src.interop.tracing import Skeleton

if TYPE_CHECKING:
    from jaxmma._src.interop.quantize_weights import Target

HESSIAN_BYTES = 2**32  # One pass over the samples gathers as many Hessians as fit in this.
_FEWEST_ROWS = 64

Sample = tuple[Any, ...]


class _Matrix(NamedTuple):
    leaf: int
    place: tuple[int, ...]  # Among the leaf's stacked layers and experts.


def checked_samples(calibration: Iterable[Sample], params: object, count: int) -> list[Sample]:
    """Reads the iterable once, since there may be several passes. Each sample has `count` args."""
    if not isinstance(calibration, Iterable):
        raise TypeError(f"calibration must be an iterable of tuples, got {calibration!r}")
    samples = list(calibration)
    if not samples:
        raise ValueError("calibration is empty; expected at least one tuple of fn's arguments")
    for sample in samples:
        if not isinstance(sample, tuple) or len(sample) != count:
            got = (
                f"a tuple of {len(sample)}" if isinstance(sample, tuple) else type(sample).__name__
            )
            raise TypeError(
                f"calibration must hold tuples of the {count} arguments that follow params, as in "
                f"[(tokens,), ...], got {got}"
            )
    abstract = (jax.core.Tracer, jax.ShapeDtypeStruct)
    if any(isinstance(leaf, abstract) for leaf in jax.tree.leaves((params, samples))):
        raise TypeError("calibration runs the model; expected real arrays, outside jit and vmap")
    if jax.process_count() > 1:
        raise ValueError("calibration needs all the devices in one process; save its result there")
    return samples


def calibrate(
    fn: Callable[..., Any],
    params: object,
    samples: Sequence[Sample],
    targets: Mapping[int, Target],
    plain: Mapping[int, QuantizedWeight],
    progress: bool,
) -> dict[int, QuantizedWeight]:
    """Improves on `plain`, the targets as they are rounded to nearest."""
    recorder, passes = _Recorder(fn, params, targets), list(_passes(targets))
    finished: dict[int, list[QuantizedArray]] = collections.defaultdict(list)
    result = {}
    for number, matrices in enumerate(passes, 1):
        label = f"jaxmma.quantize_weights, pass {number} of {len(passes)}"
        sizes = [
            targets[leaf].leaf.nbytes // math.prod(targets[leaf].stack) for leaf, _ in matrices
        ]
        with _outside_any_mesh():
            moments = {matrix: _no_moments(targets[matrix.leaf].k) for matrix in matrices}
        with Progress(f"{label}, running the samples", sum(sizes), progress) as shown:
            for i, sample in enumerate(samples):
                _accumulate(moments, recorder.inputs(sample, set(matrices)), targets)
                shown.advance(sum(sizes) * (i + 1) // len(samples) - sum(sizes) * i // len(samples))
        with Progress(f"{label}, rounding", sum(sizes), progress) as shown, _outside_any_mesh():
            for matrix, size in zip(matrices, sizes, strict=True):
                leaf, target = matrix.leaf, targets[matrix.leaf]
                if not finished[leaf]:
                    values, rounded = _off_mesh((target.leaf, plain[leaf].array))
                piece, layout = dataclasses.replace(target, leaf=values).piece(matrix.place)
                better = _improved(piece, rounded[matrix.place], moments.pop(matrix), layout)
                finished[leaf].append(jax.block_until_ready(better))
                if len(finished[leaf]) == math.prod(target.stack):
                    array = jax.tree.map(_stacked_like, plain[leaf].array, *finished.pop(leaf))
                    result[leaf] = assemble_weight(array, target.layout)
                shown.advance(size)
    if not recorder.met_tokens:
        raise ValueError("calibration brought no token to any weight; expected samples with some")
    return result


def _passes(targets: Mapping[int, Target]) -> Iterator[list[_Matrix]]:
    matrices: list[_Matrix] = []
    held = 0
    for leaf, target in targets.items():
        for place in np.ndindex(target.stack):
            size = 4 * target.k**2
            if matrices and held + size > HESSIAN_BYTES:
                yield matrices
                matrices, held = [], 0
            matrices.append(_Matrix(leaf, place))
            held += size
    yield matrices


class _Recorder:
    """Runs the model, and hands the inputs of its products to the host.

    A callback reaches inside any control flow, and the host can cut out each expert's tokens.
    """

    def __init__(
        self, fn: Callable[..., Any], params: object, targets: Mapping[int, Target]
    ) -> None:
        self.met_tokens = False
        self._params, self._targets = params, targets
        self._wanted: set[_Matrix] = set()
        self._found: list[tuple[int, _Matrix, NDArray[Any]]] = []
        paths = {target.path for target in targets.values()}
        select = selector(lambda path, _: path in paths)

        def run(arrays: list[jax.Array], skeleton: Skeleton) -> None:
            tracing.run(fn, skeleton.join(arrays), [0], select, Rewrite(observe=self._observe))

        self._run = jax.jit(run)

    def inputs(self, sample: Sample, wanted: set[_Matrix]) -> list[tuple[_Matrix, NDArray[Any]]]:
        """The `[tokens, K]` inputs that one sample brings to the wanted matrices."""
        self._wanted, self._found = wanted, []
        self._run(*Skeleton.split(((self._params, *sample), {})))
        jax.effects_barrier()
        found, self._found = self._found, []
        # Callbacks come in any order, and that of the sums must not change between runs.
        return [each[1:] for each in sorted(found, key=lambda each: each[0])]

    def _observe(self, seen: Observation) -> None:
        if (target := self._targets.get(seen.leaf)) is None:
            return
        _, contracted, _ = target.layout.groups(target.leaf.ndim)
        # A weight that is also multiplied along other axes is calibrated for its stored ones.
        if all(factor.axis in contracted for factor in seen.contracted):
            receive = functools.partial(self._receive, seen.leaf, seen.contracted)
            jax.debug.callback(receive, seen.x, seen.corners, seen.group_sizes)

    def _receive(
        self, leaf: int, factors: views.Axis, x: Any, corners: Any, group_sizes: Any
    ) -> None:
        target = self._targets[leaf]
        stack, _, _ = target.layout.groups(target.leaf.ndim)
        x, corners = np.asarray(x), np.asarray(corners).reshape(-1, target.leaf.ndim)
        if group_sizes is None:
            groups = list(x.reshape(len(corners), *x.shape[-2:]))
        else:
            groups = np.split(x, np.maximum(np.asarray(group_sizes), 0).cumsum())[:-1]
        for corner, rows in zip(corners, groups, strict=True):
            matrix = _Matrix(leaf, tuple(corner[list(stack)].tolist()))
            if matrix in self._wanted and len(rows):
                self.met_tokens = True
                padded = _padded(rows, target, factors, corner)
                self._found.append((zlib.crc32(padded.view(np.uint8).data), matrix, padded))


def _padded(
    rows: NDArray[Any], target: Target, factors: views.Axis, corner: NDArray[Any]
) -> NDArray[Any]:
    """Adds zeros: for the channels that the product skips, and tokens up to a power of two."""
    count = max(1 << (len(rows) - 1).bit_length(), _FEWEST_ROWS)  # Few shapes, few compilations.
    padded = np.zeros((count, target.k), rows.dtype)
    if rows.shape[1] == target.k:
        padded[: len(rows)] = rows
        return padded
    _, contracted, _ = target.layout.groups(target.leaf.ndim)
    index = np.tile(corner[:, None], rows.shape[1])
    steps = np.indices([factor.size for factor in factors]).reshape(len(factors), rows.shape[1])
    for factor, step in zip(factors, steps, strict=True):
        index[factor.axis] += factor.stride * step
    sizes = [target.leaf.shape[axis] for axis in contracted]
    padded[: len(rows), np.ravel_multi_index(tuple(index[list(contracted)]), sizes)] = rows
    return padded


def _no_moments(k: int) -> Moments:
    return Moments(jnp.zeros((k, k), jnp.float32), jnp.zeros((), jnp.int32))


def _accumulate(
    moments: dict[_Matrix, Moments],
    inputs: Iterable[tuple[_Matrix, NDArray[Any]]],
    targets: Mapping[int, Target],
) -> None:
    with _outside_any_mesh():
        for matrix, x in inputs:
            moments[matrix], finite = _added(moments[matrix], x)
            if not finite:
                raise ValueError(
                    f"calibration gives {targets[matrix.leaf].path} an input with a NaN, an "
                    "infinity or squares beyond float32; expected finite samples and parameters"
                )


@functools.partial(jax.jit, donate_argnums=0)
def _added(moments: Moments, x: jax.Array) -> tuple[Moments, jax.Array]:
    narrow = x.dtype == jnp.bfloat16
    x = x if narrow else x.astype(jnp.float32)
    precision = "default" if narrow else "highest"
    gram = moments.gram + jnp.matmul(
        x.T, x, precision=precision, preferred_element_type=jnp.float32
    )
    tokens = moments.tokens + (x != 0).any(1).sum(dtype=jnp.int32)  # Rows of zeros are padding.
    return Moments(gram, tokens), jnp.isfinite(jnp.diagonal(gram)).all()


@functools.partial(jax.jit, static_argnums=3)
def _improved(
    piece: jax.Array, nearest: QuantizedArray, moments: Moments, layout: WeightLayout
) -> QuantizedArray:
    matrix = layout.in_stored_basis(piece)
    gram = layout.rotated(layout.rotated(moments.gram, 0), 1)
    result: QuantizedArray = gptq(matrix, nearest, moments._replace(gram=gram))
    return result


def _outside_any_mesh() -> Any:
    """Each matrix is rounded whole, on one device."""
    return jax.set_mesh(None)


def is_on_a_mesh(x: Any) -> bool:
    return isinstance(x, jax.Array) and not jax.typeof(x).sharding.mesh.empty


def _off_mesh(arrays: tuple[Any, QuantizedArray]) -> tuple[Any, QuantizedArray]:
    return jax.device_get(arrays) if any(map(is_on_a_mesh, jax.tree.leaves(arrays))) else arrays


def _stacked_like(model: jax.Array, *pieces: jax.Array) -> jax.Array:
    stacked = jnp.stack(pieces).reshape(model.shape)
    return jax.device_put(stacked, model.sharding) if is_on_a_mesh(model) else stacked
