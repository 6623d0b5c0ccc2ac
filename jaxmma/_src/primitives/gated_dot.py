"""The primitive for the first half of a gated MLP that trains.

It is a gated `recipe_dot` that also returns its two halves, as constants. The next product's
quantizer computes the hidden layer from them, and so does the one for their gradients, so neither
of those is ever stored in 16 bits.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax.interpreters import ad

from jaxmma._src.core.epilogue import Epilogue
from jaxmma._src.core.hidden import Hidden
from jaxmma._src.core.product import Side
from jaxmma._src.mesh import explicit
from jaxmma._src.primitives import recipe_dot, rules
from jaxmma._src.primitives.recipe_dot import RecipeProduct
from jaxmma._src.primitives.recipe_tangent import bind_recipe_tangent
from jaxmma._src.primitives.rules import Aval, Axes, MeshAxes, Tangent, Tree
from jaxmma._src.primitives.served_gate import ServedGate


class Output(NamedTuple):
    """A product's result and, if it is a hidden layer, what that was computed from."""

    value: jax.Array
    source: Hidden | ServedGate | None = None


def bind_layer(product: RecipeProduct) -> list[Output]:
    """As `bind_recipe_dots`. Beside stored weights, a kernel's epilogue gates for less."""
    epilogue, params = product.epilogue, product.params
    is_bare_gate = epilogue.gated and epilogue.activation and not jax.tree.leaves(epilogue)
    if not (is_bare_gate and params.constant is None and params.format(Side.LHS)):
        return list(map(Output, recipe_dot.bind_recipe_dots(product)))
    leaves, tree = jax.tree.flatten(product)
    hidden, *halves = gated_dot_p.bind(*leaves, tree=tree)
    return [Output(hidden, _hidden(product, halves))]


def _hidden(product: RecipeProduct, halves: Sequence[jax.Array]) -> Hidden:
    assert product.epilogue.activation is not None
    return Hidden(halves[0], halves[1], product.epilogue.activation)


def _ungated(product: RecipeProduct) -> RecipeProduct:
    return dataclasses.replace(product, epilogue=Epilogue())


def _in_steps(*leaves: jax.Array, tree: Tree) -> list[jax.Array]:
    product: RecipeProduct = tree.unflatten(explicit.without_explicit_types(leaves))
    halves = recipe_dot.bind_recipe_dots(_ungated(product))
    # A derivative of these steps then keeps only the halves.
    return [*jax.checkpoint(Hidden.values)(_hidden(product, halves)), *halves]


def _types(*leaves: Aval, tree: Tree) -> list[Aval]:
    return recipe_dot.result_types(tree.unflatten(leaves)) * 3


def _batch(
    args: Sequence[jax.Array], axes: Axes, mesh_axes: MeshAxes, *, tree: Tree
) -> rules.Batched:
    steps, layouts = functools.partial(_in_steps, tree=tree), tree.unflatten(args).params.layouts
    return rules.batch_through(steps, args, axes, mesh_axes, layouts)


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[Tangent], *, tree: Tree
) -> rules.Derivative:
    product: RecipeProduct = tree.unflatten(primals)
    halves, linear_map = recipe_dot.linearize(_ungated(product), tree.unflatten(tangents))
    hidden = _hidden(product, halves)
    results = [*hidden.values(), *halves]
    changes: list[Tangent] = list(map(rules.zero_tangent, results))
    if linear_map is not None:
        saved = explicit.with_explicit_types(hidden, product.params.layouts[2])
        changes[:1] = bind_recipe_tangent(dataclasses.replace(linear_map, halves=saved))
    return results, changes


gated_dot_p = rules.define(
    "jaxmma_gated_dot", lambda _, *leaves, tree: _in_steps(*leaves, tree=tree)
)
gated_dot_p.def_abstract_eval(_types)
rules.def_batching(gated_dot_p, _batch)
ad.primitive_jvps[gated_dot_p] = _jvp
