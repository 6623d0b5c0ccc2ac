"""Small conversions that take the same path through a kernel as given ones, beside XLA's bits."""

import dataclasses
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmma._src.backends import native_quantize
from jaxmma._src.backends.cuda import quantize_hidden
from jaxmma._src.backends.xla.quantize import xla_dequantize, xla_quantize
from jaxmma._src.core import formats
from jaxmma._src.core.array import assemble, swap_shape_if
from jaxmma._src.core.hidden import Hidden
from jaxmma._src.core.operand import Operand
from jaxmma._src.core.product import QuantizeSpec

_Array = np.ndarray[Any, Any]
_Results = tuple[list[jax.Array], list[jax.Array]]  # The kernel's, then XLA's.

_SHAPE = (2, 200, 264)  # Whole tiles and partial ones, along each axis.
# Here each activation and its slope lie a tenth of a step or more from a tie in bfloat16, so a
# kernel's approximate functions round as XLA's do.
GATES = (-2, -1.5, -0.5, 0.25, 1.5, 1.75, 2.5, 3.25)


@dataclasses.dataclass(frozen=True)
class Quantize:
    """The quantizer of one axis, or with `both_axes` the one that training uses."""

    specs: tuple[QuantizeSpec, ...]
    dtype: np.dtype[Any]
    stochastic: bool
    has_given_scale: bool = False
    both_axes: bool = False

    def __str__(self) -> str:
        return f"its quantize kernel for {self.dtype} to {self.specs[0].format}"

    def arguments(self) -> tuple[_Array | None, ...]:
        random = np.random.default_rng(0)
        # On this grid a Hadamard transform is exact in float32, in any order of its sums.
        x = np.round(random.standard_normal(_SHAPE) * 32) / 32
        x *= np.exp2(random.integers(-3, 4, (*_SHAPE[:2], 1)))
        if not any(spec.hadamard for spec in self.specs):
            x[-1, 1, 1] = np.nan
        scale = np.full(_SHAPE[:1], 0.03, np.float32) if self.has_given_scale else None
        seed = random.integers(2**32, size=(_SHAPE[0], 2), dtype=np.uint32)
        return x.astype(self.dtype), scale, seed if self.stochastic else None

    def results(self, x: jax.Array, scale: jax.Array | None, seed: jax.Array | None) -> _Results:
        if self.both_axes:
            seeds = {} if seed is None else {spec.axis: seed for spec in self.specs}
            leaves = native_quantize.native_quantize_both_axes(x, seeds, self.specs)
        else:
            leaves = native_quantize.native_quantize(x, scale, seed, self.specs[0])
        count = len(leaves) // len(self.specs)
        got, expected = [], []
        for i, spec in enumerate(self.specs):
            values = spec.hadamard.apply(x.astype(jnp.float32), spec.axis) if spec.hadamard else x
            got += _decoded(leaves[i * count : (i + 1) * count], spec)
            expected += _decoded(xla_quantize(values, scale, seed, spec.rounding_only), spec)
        return got, expected


@dataclasses.dataclass(frozen=True)
class QuantizeHidden:
    """The quantizer that computes a hidden layer or, `backward`, its halves' gradients."""

    specs: tuple[QuantizeSpec, ...]
    activation: str
    backward: bool

    def __str__(self) -> str:
        what = "the gradients of a hidden layer" if self.backward else "a hidden layer"
        return f"its quantize kernel for {what} with {self.activation} to {self.specs[0].format}"

    def arguments(self) -> tuple[_Array | None, ...]:
        """The gate's factors are powers of two, which bring no value nearer to a tie."""
        random = np.random.default_rng(0)
        factors = random.choice([-2, -1, -0.5, 0.5, 1, 2], (2, *_SHAPE))
        factors *= np.exp2(random.integers(-3, 4, (2, *_SHAPE[:2], 1)))
        gate, up, dh = (x.astype(jnp.bfloat16) for x in (random.choice(GATES, _SHAPE), *factors))
        return gate, up, dh if self.backward else None

    def results(self, gate: jax.Array, up: jax.Array, dh: jax.Array | None) -> _Results:
        hidden = Hidden(gate, up, self.activation, dh)
        leaves = iter(quantize_hidden.quantize_hidden(hidden, None, self.specs))
        # XLA may skip a cast to bfloat16 and back, but not this.
        arrays = [lax.reduce_precision(x.astype(jnp.float32), 8, 7) for x in hidden.values()]
        got, expected = [], []
        for spec, x in itertools.product(self.specs, arrays):
            got += _decoded([next(leaves), next(leaves)], spec)
            expected += _decoded(xla_quantize(x, None, None, spec), spec)
        return got, expected


def _decoded(leaves: list[jax.Array], spec: QuantizeSpec) -> list[jax.Array]:
    """The elements as numbers, since the sign of a zero is free, and then the scales."""
    q = assemble(spec.format, spec.axis, spec.padding(_SHAPE), *leaves)
    return [Operand.stored(q).elements(), *leaves[1:]]


@dataclasses.dataclass(frozen=True)
class Dequantize:
    spec: QuantizeSpec
    dtype: np.dtype[Any]

    def __str__(self) -> str:
        return f"its dequantize kernel for {self.spec.format} to {self.dtype}"

    def arguments(self) -> tuple[_Array | None, ...]:
        """Every code, under scales with which no value is a float32 subnormal."""
        random = np.random.default_rng(0)
        format, stored = self.spec.format, swap_shape_if(_SHAPE, self.spec.axis)
        data = random.integers(256, size=formats.data_shape(format, stored), dtype=np.uint8)
        scales = np.exp2(random.uniform(-4, 0, formats.scales_shape(format, stored)))
        if math.prod(scales.shape[1:]) > 1:
            scales[-1, -1, -1] = np.nan
        leaves = data, scales.astype(format.scale.dtype).view(format.scale.storage)
        tensor_scale = random.uniform(0.25, 1, _SHAPE[0]).astype(np.float32)
        return (*leaves, tensor_scale) if formats.has_tensor_scale(format) else leaves

    def results(self, *leaves: jax.Array) -> _Results:
        q = assemble(self.spec.format, self.spec.axis, self.spec.padding(_SHAPE), *leaves)
        return [native_quantize.native_dequantize(q, self.dtype)], [xla_dequantize(q, self.dtype)]


Conversion = Quantize | QuantizeHidden | Dequantize


def mismatch(got: list[_Array], expected: list[_Array]) -> str | None:
    """How a kernel's results differ from XLA's, or None."""
    ours, theirs = (
        np.concatenate([x.astype(np.float32).ravel() for x in arrays]) for arrays in (got, expected)
    )
    wrong = np.count_nonzero((ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs)))
    return f"{wrong} of {ours.size} outputs differ from XLA's" if wrong else None
