"""`quantize_weights`."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxmma._src.core import codecs
from jaxmma._src.core.array import QuantizedArray
from jaxmma._src.core.filters import Filter, selector
from jaxmma._src.core.formats import Format, has_tensor_scale
from jaxmma._src.core.progress import Progress
from jaxmma._src.core.weight import QuantizedWeight, WeightLayout, assemble_weight
from jaxmma._src.interop import tracing
from jaxmma._src.interop.calibration import Sample, calibrate, checked_samples, is_on_a_mesh
from jaxmma._src.interop.explanation import nothing_selected
from jaxmma._src.interop.rewrite import Rewrite
from jaxmma._src.interop.tracing import Skeleton
from jaxmma._src.interop.uses import Use
from jaxmma._src.ops.quantize import quantize

_LONGEST_ROTATION = 128
_Params = TypeVar("_Params")
FormatChoice = str | Format | Callable[[str], str | Format | None]


def quantize_weights(
    fn: Callable[..., Any],
    params: _Params,
    *args: Any,
    format: FormatChoice,
    filter: Filter | None = None,
    calibration: Iterable[Sample] | None = None,
    hadamard: bool = False,
    progress: bool = True,
) -> _Params:
    """Stores a model's weights in a block-scaled format, for `autocast(fn)` to read.

    It traces `fn(params, *args)` to find which leaves are weights, and along which axes they are
    contracted. NVFP4 weights that share an input, as q, k and v do, share their tensor scale.

    Args:
      fn: The model, as for `autocast`.
      params: A pytree. Its arrays may be NumPy's, and reach the device one matrix at a time.
      *args: The other arguments. Only the shapes and dtypes of their arrays matter.
      format: A format or its name, or a function of a weight's dotted path that returns one, or
        None to leave that weight.
      filter: As for `autocast`.
      calibration: Tuples like `args`, with real data. The model runs on them, and each matrix gets
        the scales and codes that keep its products closest, by GPTQ.
      hadamard: Whether to rotate each block of K: in the weight now, and in the activations on
        each call. That spreads outliers over their block.
      progress: Whether long work shows its progress on standard error.

    Returns:
      `params`, with those leaves as `QuantizedWeight`s.

    >>> import jax.numpy as jnp, jaxmma
    >>> def apply(params, x):
    ...     return jnp.einsum("td,dhe->the", x, params["query"])
    >>> params, x = {"query": jnp.ones((128, 4, 32))}, jnp.ones((2, 128))
    >>> small = quantize_weights(apply, params, x, format="mxfp4")
    >>> small["query"].array
    QuantizedArray(mxfp4[128, 128], axis=-2)
    >>> jaxmma.autocast(apply)(small, x).shape
    (2, 4, 32)
    """
    if not isinstance(hadamard, bool):
        raise TypeError(f"hadamard must be True or False, got {hadamard!r}")
    samples = None if calibration is None else checked_samples(calibration, params, len(args))
    targets = find_targets(fn, params, args, format, filter)
    if hadamard:
        targets = {number: target.with_rotation() for number, target in targets.items()}
    scales = shared_tensor_scales(targets)
    total = sum(target.leaf.nbytes for target in targets.values())
    with Progress("jaxmma.quantize_weights", total, progress) as shown:
        stored = {n: _quantized(target, scales.get(n), shown) for n, target in targets.items()}
    if samples is not None:
        stored = calibrate(fn, params, samples, targets, stored, progress)
    return with_leaves(params, stored)


@dataclasses.dataclass(frozen=True)
class Target:
    """A leaf to quantize.

    Attributes:
      inputs: One for each of its products. Equal ones stand for the same value.
    """

    path: str
    leaf: Any
    format: Format
    layout: WeightLayout
    inputs: tuple[Hashable, ...]

    @property
    def stack(self) -> tuple[int, ...]:
        """The shape of its stacked layers or experts."""
        return tuple(self.leaf.shape[axis] for axis in self.layout.groups(self.leaf.ndim)[0])

    @property
    def k(self) -> int:
        return math.prod(self.leaf.shape[axis] for axis in self.layout.groups(self.leaf.ndim)[1])

    def with_rotation(self) -> "Target":
        """The rotation is as long as a block, or the longest part of one that divides K."""
        size = math.gcd(self.k, self.format.block[1] or _LONGEST_ROTATION)
        layout = dataclasses.replace(self.layout, hadamard=size if size > 1 else 0)
        return dataclasses.replace(self, layout=layout)

    def piece(self, index: tuple[int, ...]) -> tuple[Any, WeightLayout]:
        """One matrix's part of the leaf, and that part's layout."""
        batch, _, _ = self.layout.groups(self.leaf.ndim)
        layout = dataclasses.replace(self.layout, axes=self.layout.axes.replace("b", ""))
        picks = dict(zip(batch, index, strict=True))
        return self.leaf[tuple(picks.get(a, slice(None)) for a in range(self.leaf.ndim))], layout

    def pieces(self) -> Iterator[tuple[tuple[int, ...], Any, WeightLayout]]:
        """Each matrix's index in the stack, its part of the leaf, and that part's layout.

        A leaf that is traced or on a mesh is one piece, so that its matrices stay where they are.
        """
        leaf = self.leaf
        if is_on_a_mesh(leaf) or isinstance(leaf, jax.core.Tracer) or math.prod(self.stack) == 1:
            yield (), leaf, self.layout
            return
        for index in np.ndindex(self.stack):
            yield index, *self.piece(index)


def find_targets(
    fn: Callable[..., Any],
    params: object,
    args: Sequence[object],
    format: FormatChoice,
    filter: Filter | None,
) -> dict[int, Target]:
    """The leaves to quantize, by their numbers among the arrays of `(params, *args)`."""
    if not callable(fn):
        raise TypeError(f"fn must be a function, got {type(fn).__name__}")
    if not callable(format):
        format = Format.named(format)
    named = tracing.named_leaves(((params,), {}), [0])
    select = None
    if filter is not None:  # It gets the caller's leaves, and not the tracers that stand for them.
        wanted = selector(filter)
        chosen = {path for path, _, leaf in named if wanted(path, leaf)}
        select = selector(lambda path, _: path in chosen)
    analysis = tracing.analyze(fn, ((params, *args), {}), [0], select, Rewrite())

    uses: dict[int, list[Use]] = collections.defaultdict(list)
    for use in analysis.uses:
        if use.selected and use.leaf is not None and use.leaf < len(named):
            uses[use.leaf].append(use)
    if not uses:
        raise nothing_selected(analysis, filter)

    targets = {}
    for number, own in sorted(uses.items()):
        path, _, leaf = named[number]
        if tracing.is_quantized(leaf):
            continue
        if (choice := format(path) if callable(format) else format) is not None:
            inputs = tuple(use.input for use in own)
            layout = _layout(path, leaf, own[0])
            targets[number] = Target(path, leaf, Format.named(choice), layout, inputs)
    if not targets:
        raise ValueError(
            "every selected weight is quantized already, or has None as its format; expected at "
            "least one to quantize"
        )
    return targets


def _layout(path: str, leaf: Any, use: Use) -> WeightLayout:
    if not use.contracted or use.free is None or {*use.contracted} & {*use.free}:
        raise ValueError(
            f"fn reshapes {path}, of shape {leaf.shape}, so that none of its axes is the K of its "
            "product; expected whole axes to be contracted. Leave it out with a filter."
        )
    used = (*use.contracted, *use.free)
    stack = [a for a in range(leaf.ndim) if a not in used and (leaf.shape[a] > 1 or a < min(used))]
    dtype = jax.dtypes.canonicalize_dtype(leaf.dtype)
    return WeightLayout.of(leaf.shape, dtype, use.contracted, stack)


def with_leaves(params: _Params, new: Mapping[int, QuantizedWeight]) -> _Params:
    arrays, skeleton = Skeleton.split(params, tracing.is_quantized)
    result: _Params = skeleton.join([new.get(number, leaf) for number, leaf in enumerate(arrays)])
    return result


def sharing_an_input(targets: Mapping[int, Target]) -> list[set[int]]:
    """Divides the targets into sets that their inputs connect."""
    sets = {number: {number} for number in targets}
    first_reader: dict[Hashable, int] = {}
    for number, target in targets.items():
        for input in target.inputs:
            joined = sets[number] | sets[first_reader.setdefault(input, number)]
            sets.update(dict.fromkeys(joined, joined))
    return [members for number, members in sets.items() if number == min(members)]


def shared_tensor_scales(targets: Mapping[int, Target]) -> dict[int, jax.Array]:
    """For the NVFP4 weights that share an input, a tensor scale for each matrix of the stack."""
    scaled = {n: target for n, target in targets.items() if has_tensor_scale(target.format)}
    scales: dict[int, jax.Array] = {}
    for numbers in sharing_an_input(scaled):
        members = [scaled[number] for number in numbers]
        # Two matrices of one stack can share an input too, as a fused gate and up do.
        within = any(len({*target.inputs}) < len(target.inputs) for target in members)
        if len(members) == 1 and not within:
            continue
        largest = list(map(_stack_amax, members))
        if within or len({target.stack for target in members}) > 1:
            largest = [amax.max() for amax in largest]
        amax = functools.reduce(jnp.maximum, largest)
        scale = quantize(amax[..., None, None], members[0].format).tensor_scale
        assert scale is not None
        scales |= {n: jnp.broadcast_to(scale, scaled[n].stack) for n in numbers}
    return scales


@functools.partial(jax.jit, static_argnums=1)
def _amax(piece: jax.Array, layout: WeightLayout) -> jax.Array:
    return codecs.largest_finite(layout.in_stored_basis(piece).astype(jnp.float32))


def _stack_amax(target: Target) -> jax.Array:
    found = [jax.block_until_ready(_amax(*piece)) for _, *piece in target.pieces()]
    return _stacked(found, target.stack)


def _stacked(pieces: Sequence[jax.Array], stack: tuple[int, ...]) -> jax.Array:
    if len(pieces) == 1:
        return pieces[0]
    return jnp.stack(pieces).reshape(*stack, *pieces[0].shape)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _rounded(
    piece: jax.Array, tensor_scale: jax.Array | None, layout: WeightLayout, format: Format
) -> QuantizedArray:
    return quantize(layout.in_stored_basis(piece), format, -2, tensor_scale=tensor_scale)


def _quantized(target: Target, scale: jax.Array | None, progress: Progress) -> QuantizedWeight:
    matrices = []
    for index, piece, layout in target.pieces():
        own = None if scale is None else scale[index]
        # Waiting frees each float matrix before the next one is made.
        matrices.append(jax.block_until_ready(_rounded(piece, own, layout, target.format)))
        progress.advance(piece.nbytes)
    array = jax.tree.map(lambda *pieces: _stacked(pieces, target.stack), *matrices)
    return assemble_weight(array, target.layout)
