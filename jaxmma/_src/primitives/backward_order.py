"""Orders the steps of a mixture's backward pass, so that XLA holds fewer copies of its rows.

A barrier among tangents becomes one among cotangents. The forward pass has none.
"""

import dataclasses
import functools
from typing import Any

import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxmma._src.primitives.gather import Combination


@jax.custom_jvp
def gradients_together(arrays: Any) -> Any:
    """The identity. None of the arrays' gradients is used before all are known."""
    return arrays


@functools.partial(gradients_together.defjvp, symbolic_zeros=True)
def _tangents_together(primals: tuple[Any], tangents: tuple[Any]) -> tuple[Any, Any]:
    all_move = not any(isinstance(x, SymbolicZero) for x in jax.tree.leaves(tangents))
    return primals[0], lax.optimization_barrier(tangents[0]) if all_move else tangents[0]


@jax.custom_jvp
def weighted_sum(combination: Combination, rows: jax.Array) -> jax.Array:
    """Adds up each token's rows: [rows, N] -> [T, N]."""
    return combination.add_up_in_steps(rows)


@functools.partial(weighted_sum.defjvp, symbolic_zeros=True)
def _sum_tangent(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (combination, rows), (changes, drows) = primals, tangents
    through_rows = None if isinstance(drows, SymbolicZero) else combination.add_up(drows)
    dweights = None if isinstance(changes.weights, SymbolicZero) else changes.weights
    return combination.add_up_in_steps(rows), weights_first(
        combination, rows, through_rows, dweights
    )


def weights_first(
    combination: Combination,
    rows: jax.Array,
    through_rows: jax.Array | None,
    dweights: jax.Array | None,
) -> jax.Array:
    """The tangent of a weighted sum, from its part `through_rows`. None is zero.

    The weights' gradient is the last to read the rows, whose gradient then takes their room.
    """
    if dweights is None:
        assert through_rows is not None
        return through_rows
    if through_rows is not None:
        through_rows, dweights = lax.optimization_barrier((through_rows, dweights))
    # The derivative then keeps the rows, and not their gathered copy.
    add_up = jax.checkpoint(Combination.add_up_in_steps, prevent_cse=False)
    tangent: jax.Array = add_up(dataclasses.replace(combination, weights=dweights), rows)
    return tangent if through_rows is None else through_rows + tangent
