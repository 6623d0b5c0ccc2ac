"""Sorts a mixture's choices and copies its tokens. ffi/cuda/common/routing.h is the other end."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmma._src.backends import ffi
from jaxmma._src.backends.cuda import availability
from jaxmma._src.backends.target import Target
from jaxmma._src.backends.verify.first_use import TESTED_CAPABILITIES
from jaxmma._src.core.routing import Routing

MOST_EXPERTS, MOST_CTAS = 1024, 64
_FEWEST_SORTED = 2049  # XLA ranks fewer choices as fast, by comparing all pairs.
_FEWEST_COPIED_BYTES = 1 << 20  # XLA joins a smaller gather to its neighbours.


def available(target: Target) -> bool:
    """These kernels have no first-use check, so they run only where they were tested."""
    is_tested = target.capability in TESTED_CAPABILITIES and availability.portable(target) is None
    return is_tested and not (target.exporting or target.is_partitioned)


def sorts(target: Target, ids: jax.Array, experts: int) -> bool:
    return available(target) and ids.size >= _FEWEST_SORTED and experts <= MOST_EXPERTS


def sort_choices(ids: jax.Array, experts: int) -> tuple[Routing, jax.Array]:
    """The order of uint32 ids [T, top_k], and how many name each expert."""
    shapes = (ids.size,), (ids.size,), (experts,), (MOST_CTAS, experts + 1)
    types = [jax.ShapeDtypeStruct(shape, jnp.int32) for shape in shapes]
    choices, places, sizes, _ = jax.ffi.ffi_call("jaxmma_sort_choices", types)(ids.ravel())
    return Routing(choices, places.reshape(ids.shape)), sizes


def can_read(x: jax.Array, routing: Routing, weights: jax.Array | None) -> bool:
    """Whether the tokens are rows of whole 16 bytes, and each choice has a row."""
    has_vectors = x.ndim == 2 and x.size != 0 and x.shape[1] * x.dtype.itemsize % 16 == 0
    is_whole = routing.segments == 1 and 0 < routing.choices.size == routing.places.size
    return has_vectors and is_whole and (weights is None or x.dtype == jnp.bfloat16)


def copies(target: Target, x: jax.Array, routing: Routing, weights: jax.Array | None) -> bool:
    if not (available(target) and can_read(x, routing, weights)):
        return False
    return x.size * x.dtype.itemsize * routing.places.shape[1] >= _FEWEST_COPIED_BYTES


def arguments(
    x: jax.Array, routing: Routing, weights: jax.Array | None
) -> tuple[list[jax.Array], dict[str, Any]]:
    """The buffers and the attribute that `read_copies` takes."""
    factors = ffi.or_empty(weights).astype(jnp.float32).ravel()
    return [x[None], routing.choices, factors], {"top_k": np.int32(routing.places.shape[1])}


def copy_tokens(x: jax.Array, routing: Routing, weights: jax.Array | None) -> jax.Array:
    """[T, N] -> [rows, N], each row times its choice's weight."""
    buffers, attributes = arguments(x, routing, weights)
    rows = jax.ShapeDtypeStruct((1, routing.choices.size, x.shape[1]), x.dtype)
    out: jax.Array = jax.ffi.ffi_call("jaxmma_copy_tokens", rows)(*buffers, **attributes)[0]
    return out
