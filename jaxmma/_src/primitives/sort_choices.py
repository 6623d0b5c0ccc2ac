"""The primitive that sorts a mixture's choices by expert, and counts each expert's."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxmma._src.backends.cuda import routing as kernels
from jaxmma._src.backends.target import Target
from jaxmma._src.core.routing import Routing, group_sizes
from jaxmma._src.primitives import rules
from jaxmma._src.primitives.rules import Aval, Axes, MeshAxes


def sort_choices(
    ids: jax.Array, experts: int, segments: int, native: bool
) -> tuple[Routing, jax.Array]:
    """For uint32 ids [T, top_k]. Those of `experts` or more come last, and are not counted."""
    if segments > 1 or not native:
        return Routing.sorting(ids, experts - 1, segments), group_sizes(ids, experts, segments)
    choices, places, sizes = sort_choices_p.bind(ids, experts=experts)
    return Routing(choices, places), sizes


def _in_xla(ids: jax.Array, *, experts: int) -> list[jax.Array]:
    return jax.tree.leaves(sort_choices(ids, experts, 1, native=False))


def _types(ids: Aval, *, experts: int) -> list[Aval]:
    return [rules.result_type(shape, jnp.int32) for shape in ((ids.size,), ids.shape, (experts,))]


def _lower(target: Target, ids: jax.Array, *, experts: int) -> list[jax.Array]:
    if kernels.sorts(target, ids, experts):
        return jax.tree.leaves(kernels.sort_choices(ids, experts))
    return _in_xla(ids, experts=experts)


def _batch(args: Sequence[jax.Array], axes: Axes, _: MeshAxes, *, experts: int) -> rules.Batched:
    return jax.vmap(functools.partial(_in_xla, experts=experts), tuple(axes))(*args), [0] * 3


sort_choices_p = rules.define("jaxmma_sort_choices", _lower)
sort_choices_p.def_abstract_eval(_types)
rules.def_batching(sort_choices_p, _batch)
