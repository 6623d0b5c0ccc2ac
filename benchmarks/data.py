"""Random operands, made on the device by programs that all contenders share."""

import collections
import dataclasses
import functools
import math
import threading
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

import jaxmma

_P = ParamSpec("_P")
_T = TypeVar("_T")
_MX_BLOCK = 32


def once(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Like `functools.cache`, but a thread waits for a value that another is computing."""
    cached: Callable[..., _T] = functools.cache(function)
    locks: dict[Hashable, threading.Lock] = collections.defaultdict(threading.Lock)

    @functools.wraps(function)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        with locks[args, tuple(kwargs.items())]:
            return cached(*args, **kwargs)

    return wrapper


def compiled(function: Callable[..., Any], *abstract: Any) -> Callable[..., Any]:
    """Compiles a function without running it."""
    return jax.jit(function).lower(*abstract).compile()


@dataclasses.dataclass(frozen=True)
class Matrix:
    """A kind of gaussian matrix: bfloat16, or quantized to `format` along `axis`.

    A `tilt` of 1 multiplies each 32 columns by a power of two from 2^-12 to 2^12, and -1 by its
    inverse. The product of two such matrices is ordinary, but their scales cannot be folded.
    """

    shape: tuple[int, ...]
    format: str | None = None
    axis: int = -1
    tilt: int = 0

    @property
    def abstract(self) -> Any:
        return _abstract(self.shape, self.format, self.axis)

    @property
    def nbytes(self) -> int:
        return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(self.abstract))

    def sampler(self) -> Callable[[int], Any]:
        """Compiles the function from a seed to a matrix."""
        draw = _gaussian(self.shape, self.tilt)
        if self.format is None:
            return lambda seed: draw(np.uint32(seed))
        quantize = _quantizer(self.shape, self.format, self.axis)
        return lambda seed: quantize(draw(np.uint32(seed)))

    def decoder(self) -> Callable[[Any], Any]:
        """Compiles the function from a matrix to its float32 values, with no native kernel."""
        return _decoder(self.shape, self.format, self.axis)


@once
def _abstract(shape: tuple[int, ...], format: str | None, axis: int) -> Any:
    plain = jax.ShapeDtypeStruct(shape, jnp.bfloat16)
    if format is None:
        return plain
    return jax.eval_shape(lambda x: jaxmma.quantize(x, format, axis), plain)


@once
def _gaussian(shape: tuple[int, ...], tilt: int) -> Callable[..., Any]:
    blocks = np.arange(shape[1]) // _MX_BLOCK
    exponents = np.random.default_rng(0).integers(-12, 13, blocks[-1] + 1)[blocks]

    def draw(seed: jax.Array) -> jax.Array:
        # Drawing in bfloat16 gives few distinct values, and data changes the power drawn.
        x = jax.random.normal(jax.random.key(seed), shape, jnp.float32)
        return (x * np.float32(2.0 ** (tilt * exponents)) if tilt else x).astype(jnp.bfloat16)

    return compiled(draw, np.uint32(0))


@once
def _quantizer(shape: tuple[int, ...], format: str, axis: int) -> Callable[..., Any]:
    return compiled(lambda x: jaxmma.quantize(x, format, axis), Matrix(shape).abstract)


@once
def _decoder(shape: tuple[int, ...], format: str | None, axis: int) -> Callable[..., Any]:
    def decode(x: Any) -> Any:
        return jaxmma.dequantize(x, implementation="xla") if format else x.astype(jnp.float32)

    return compiled(decode, _abstract(shape, format, axis))
