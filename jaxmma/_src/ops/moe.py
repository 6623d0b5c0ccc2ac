"""`moe`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh

from jaxmma._src.backends import debug
from jaxmma._src.core import checks
from jaxmma._src.core.codecs import sum_dtype
from jaxmma._src.core.epilogue import Epilogue
from jaxmma._src.core.groups import Groups
from jaxmma._src.core.recipe import Recipe
from jaxmma._src.core.routing import Routing
from jaxmma._src.mesh import explicit, internals
from jaxmma._src.mesh.explicit import OutSharding
from jaxmma._src.mesh.layout import Layout, segments_for
from jaxmma._src.ops import placement
from jaxmma._src.ops.arguments import (
    check_options,
    parse_argument,
    parse_group_offset,
    parse_integers,
    to_int32,
)
from jaxmma._src.ops.experts import ExpertOptions, Tokens, place_experts, project_rows
from jaxmma._src.ops.layers import Activation, check_activation, check_input, mlp_projections
from jaxmma._src.ops.projections import Projection, projection_dtype
from jaxmma._src.ops.served_gate import served_gate
from jaxmma._src.primitives import gather
from jaxmma._src.primitives.backward_order import gradients_together, weighted_sum
from jaxmma._src.primitives.gated_dot import Output
from jaxmma._src.primitives.gather import Combination
from jaxmma._src.primitives.rules import Layouts
from jaxmma._src.primitives.sort_choices import sort_choices

# What follows a product is cheap, so its derivative keeps only that product's 16-bit result.
_recomputed = functools.partial(jax.checkpoint, prevent_cse=False)


def moe(
    x: Any,
    gate: Any,
    up: Any,
    down: Any,
    expert_ids: Any,
    expert_weights: Any,
    *,
    activation: Activation = "silu",
    biases: Sequence[Any] | None = None,
    group_offset: Any = None,
    recipe: str | Recipe | None = None,
    key: jax.Array | None = None,
    out_sharding: OutSharding = None,
    implementation: str | None = None,
) -> jax.Array:
    """A mixture of experts: for each token, the weighted sum of its chosen experts' `mlp`s.

    Args:
      x: [T, K].
      gate: [G, K, H]: a float array, a `QuantizedArray` blocked along K, or a `QuantizedWeight`.
        With None, the hidden layer is `activation(x @ up)`.
      up: [G, K, H].
      down: [G, H, N].
      expert_ids: [T, top_k] integers, which may be traced, and may repeat. An id that names none
        of these experts adds nothing.
      expert_weights: [T, top_k] floats, which multiply the experts' results.
      activation: As for `mlp`. A function must treat each row by itself.
      biases: Those of gate, up and down, each [G, columns] or None.
      group_offset: The id of the first of these experts, by default 0. It may be traced.
      recipe: As for `ragged_scaled_dot`.
      key: As for `scaled_dot`.
      out_sharding: That of the result, as for `scaled_dot`.
      implementation: As for `scaled_dot`.

    Returns:
      [T, N], in the dtype that `mlp` gives.

    >>> import jax.numpy as jnp, jaxmma
    >>> up = jaxmma.quantize(jnp.ones((2, 32, 32)), "mxfp4", axis=1)
    >>> down = jnp.stack([jnp.ones((32, 1)), -jnp.ones((32, 1))])
    >>> ids, weights = jnp.array([[0, 1], [1, 7]]), jnp.array([[0.75, 0.25], [0.5, 0.5]])
    >>> moe(jnp.ones((2, 32)), None, up, down, ids, weights, activation="relu")
    Array([[ 512.],
           [-512.]], dtype=float32)
    """
    x = parse_argument("x", x, None).value
    check_activation(activation)
    projections = mlp_projections(x.shape, gate, up, down, biases, has_experts=True)
    choices = _checked_choices(x.shape[0], expert_ids, expert_weights, group_offset)
    recipe = check_options(recipe, key, out_sharding, implementation)
    *first, last = (internals.is_transpose(projection.w) for projection in projections)
    inner, outer = (
        ExpertOptions(recipe, None, None, implementation, own) for own in (all(first), last)
    )
    named = None if callable(activation) else activation
    static = _Static((inner, outer), named, debug.pinned_kernel())
    function = _as_tree(activation) if callable(activation) else None
    out: jax.Array = _placed_moe(x, projections, choices, function, key, static)
    if explicit.mesh_of(out, out_sharding).empty:  # The arguments are on one device.
        return out
    return explicit.constrain(out, out_sharding)


class _Choices(NamedTuple):
    ids: jax.Array
    weights: jax.Array
    offset: jax.Array | None


@dataclasses.dataclass(frozen=True)
class _Static:
    """`pin` is here only so that another one is traced anew."""

    options: tuple[ExpertOptions, ExpertOptions]  # For gate and up, and for down.
    activation: str | None
    pin: debug.Pin | None


def _as_tree(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """The arrays of a `Partial` stay leaves, so that other values need no new trace."""
    if all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(function)):
        return function
    return jax.tree_util.Partial(function)


def _checked_choices(tokens: int, ids: Any, weights: Any, offset: Any) -> _Choices:
    ids, weights = parse_integers("expert_ids", ids), checks.float_array("expert_weights", weights)
    if len(ids.shape) != 2 or ids.shape[0] != tokens or weights.shape != ids.shape:
        raise checks.ShapeError(
            f"expert_ids has shape {ids.shape} and expert_weights {weights.shape}; expected "
            f"[{tokens}, top_k] for both, with a row for each token of x"
        )
    checks.dimensions("expert_ids, flattened,", (tokens * ids.shape[1],))
    return _Choices(ids, weights, None if offset is None else parse_group_offset(offset))


# An empty layer uses no argument, but must still run on their devices.
@functools.partial(jax.jit, static_argnums=5, inline=True, keep_unused=True)
def _placed_moe(
    x: Any,
    projections: Sequence[Projection],
    choices: _Choices,
    function: Callable[..., jax.Array] | None,
    key: jax.Array | None,
    static: _Static,
) -> jax.Array:
    """The result's tokens are split as those of x. Each device sorts its own."""
    mesh = explicit.mesh_of((x, projections, choices))
    layout = placement.logical_layout(mesh, x)
    defers = all(leaf.dtype != np.float64 for leaf in jax.tree.leaves((x, projections)))
    first, inner = place_experts(mesh, layout, projections[:-1], defers)
    down, outer = place_experts(mesh, inner[2], projections[-1:], defers)
    if function is not None:
        function = functools.partial(_activated, mesh, inner[2], function)
    segments = segments_for(mesh, layout, x.shape[0])
    layer = functools.partial(_layer, static, function, segments, inner, outer)
    out = explicit.run(mesh, layer, x, [*first, *down], choices, key)
    return explicit.with_layout(mesh, out, layout.of(layout[-2], ()))


def _activated(
    mesh: AbstractMesh, layout: Layout, function: Callable[..., jax.Array], *halves: jax.Array
) -> jax.Array:
    def checked(*halves: jax.Array) -> jax.Array:
        hidden = function(*halves)
        checks.float_array("the result of activation", hidden)
        if hidden.shape[:-1] != halves[0].shape[:-1]:
            raise checks.ShapeError(
                f"activation turned shape {halves[0].shape} into {hidden.shape}; "
                "expected the same rows"
            )
        return hidden

    return explicit.call_outside(mesh, checked, halves, layout)


def _layer(
    static: _Static,
    function: Callable[..., jax.Array] | None,
    segments: int,
    inner: Layouts,
    outer: Layouts,
    x: Any,
    projections: Sequence[Projection],
    choices: _Choices,
    key: jax.Array | None,
) -> jax.Array:
    *first, down = projections
    options, last_options = (dataclasses.replace(own, key=key) for own in static.options)
    count, _, columns = down.w.shape
    if 0 in (count, *choices.ids.shape):
        dtypes = (projection_dtype(x, each) for each in first)
        dtype = projection_dtype(jax.ShapeDtypeStruct((), jnp.result_type(*dtypes)), down)
        return jnp.zeros_like(jax.tree.leaves(x)[0], dtype, (x.shape[0], columns))

    # As unsigned numbers, the ids of other experts are all the larger. Their rows come last.
    ids = to_int32(choices.ids) - (0 if choices.offset is None else to_int32(choices.offset))
    ids = lax.bitcast_convert_type(ids, jnp.uint32)
    routing, sizes = sort_choices(ids, count, segments, options.native)
    groups = Groups(sizes, ids.size, segments=segments)

    hidden, source = _hidden_layer(
        Tokens(x, routing), first, groups, ids, static.activation, function, options, inner
    )
    check_input(hidden.shape, "the hidden layer", down.w.shape, "down", has_experts=True)
    if function is None:
        rest = static.activation, options.recipe, hidden.dtype, routing
        source = source or served_gate(x, projections, *rest)
    # Or XLA would put off the wgrad of down, and hold its operands meanwhile.
    hidden, w = gradients_together((hidden, down.w))
    last = Output(hidden, source), [Projection(w, None)], groups, Epilogue(), last_options, outer
    combination = Combination(routing, jnp.where(ids < count, choices.weights, 0), options.native)
    if down.bias is None:
        return project_rows(*last, combination)[0].value

    def combine(combination: Combination, rows: jax.Array, bias: jax.Array) -> jax.Array:
        return weighted_sum(combination, _biased(routing, groups, ids, rows, bias))

    result: jax.Array = _recomputed(combine)(combination, project_rows(*last)[0].value, down.bias)
    return result.astype(projection_dtype(hidden, down))


def _hidden_layer(
    tokens: Tokens,
    projections: Sequence[Projection],
    groups: Groups,
    ids: jax.Array,
    activation: str | None,
    function: Callable[..., jax.Array] | None,
    options: ExpertOptions,
    layouts: Layouts,
) -> Output:
    """An epilogue finds each row's bias by a search, and its gradient by a scatter."""
    epilogue = Epilogue(activation=activation, gated=len(projections) == 2)
    biases = [projection.bias for projection in projections]
    if function is None and all(bias is None for bias in biases):
        return project_rows(tokens, projections, groups, epilogue, options, layouts)[0]
    dtypes = [projection_dtype(tokens.x, projection) for projection in projections]

    def finish(sums: Sequence[jax.Array], biases: Sequence[jax.Array | None]) -> jax.Array:
        biased = list(map(functools.partial(_biased, tokens.routing, groups, ids), sums, biases))
        if function is None:
            return epilogue.activate(biased)[0].astype(jnp.result_type(*dtypes))
        return function(*(out.astype(dtype) for out, dtype in zip(biased, dtypes, strict=True)))

    sums = project_rows(tokens, projections, groups, Epilogue(), options, layouts)
    return Output(_recomputed(finish)([out.value for out in sums], biases))


def _biased(
    routing: Routing, groups: Groups, ids: jax.Array, rows: jax.Array, bias: jax.Array | None
) -> jax.Array:
    """Adds each row's expert's bias, in float32 or more."""
    rows = rows.astype(sum_dtype(rows))
    if bias is None:
        return rows
    owners = routing.of_choices.copy_tokens(jnp.minimum(ids, groups.count).ravel())
    return rows + gather.copy_to_rows(groups, owners.astype(jnp.int32), bias.astype(rows.dtype))
