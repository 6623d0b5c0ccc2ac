"""The primitive for the last product of a mixture that trains, with the sum of each token's rows.

The product's dy is a weighted copy of the tokens' cotangent for each row. Since one linear map has
both steps, the quantizer gathers those copies itself, and they are never stored in 16 bits.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
from jax.interpreters import ad

from jaxmma._src.mesh import explicit
from jaxmma._src.mesh.layout import free_devices
from jaxmma._src.primitives import recipe_dot, rules
from jaxmma._src.primitives.backward_order import weighted_sum, weights_first
from jaxmma._src.primitives.gather import Combination
from jaxmma._src.primitives.recipe_dot import RecipeProduct
from jaxmma._src.primitives.recipe_tangent import bind_recipe_tangent
from jaxmma._src.primitives.rules import Aval, Axes, MeshAxes, Tangent, Tree


def bind_combined_dot(product: RecipeProduct, combination: Combination) -> jax.Array:
    """[T, N], for a ragged product with one weight and no epilogue."""
    leaves, tree = jax.tree.flatten((product, combination))
    params, is_split = product.params, free_devices(explicit.mesh_of(leaves)) > 1
    quantizes_dy = params.constant is None and params.recipe.gradients is not None
    bind = combined_dot_p.bind if quantizes_dy and not is_split else _in_steps
    out: jax.Array = bind(*leaves, tree=tree)[0]
    return out


def _in_steps(*leaves: jax.Array, tree: Tree) -> list[jax.Array]:
    product, combination = tree.unflatten(leaves)
    return [weighted_sum(combination, recipe_dot.bind_recipe_dot(product)[0])]


def _types(*leaves: Aval, tree: Tree) -> list[Aval]:
    product, combination = tree.unflatten(leaves)
    (rows,) = recipe_dot.result_types(product)
    return [rules.result_type((combination.weights.shape[0], rows.shape[2]), rows.dtype)]


def _batch(
    args: Sequence[jax.Array], axes: Axes, mesh_axes: MeshAxes, *, tree: Tree
) -> rules.Batched:
    steps, layouts = functools.partial(_in_steps, tree=tree), tree.unflatten(args)[0].params.layouts
    return rules.batch_through(steps, args, axes, mesh_axes, layouts)


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[Tangent], *, tree: Tree
) -> rules.Derivative:
    (product, combination), (changes, moved) = tree.unflatten(primals), tree.unflatten(tangents)
    if all(isinstance(operand.data, ad.Zero) for operand in changes.operands):
        return rules.jvp_through(functools.partial(_in_steps, tree=tree), primals, tangents)
    (rows,), linear_map = recipe_dot.linearize(product, changes)
    assert linear_map is not None
    (through_rows,) = bind_recipe_tangent(dataclasses.replace(linear_map, combination=combination))
    dweights = None if isinstance(moved.weights, ad.Zero) else moved.weights
    tangent = weights_first(combination, rows[0], through_rows[0], dweights)
    return [combination.add_up_in_steps(rows[0])], [tangent]


def _transpose(
    cotangents: Sequence[Tangent], *leaves: jax.Array, tree: Tree
) -> list[jax.Array | None]:
    """For `jax.linear_transpose`, in the weights of the sum."""

    def steps(*unknowns: jax.Array) -> list[jax.Array]:
        rest = iter(unknowns)
        return _in_steps(
            *(next(rest) if ad.is_undefined_primal(x) else x for x in leaves), tree=tree
        )

    transposed = jax.linear_transpose(steps, *(x.aval for x in leaves if ad.is_undefined_primal(x)))
    return rules.for_unknowns(leaves, transposed(list(map(ad.instantiate_zeros, cotangents))))


combined_dot_p = rules.define(
    "jaxmma_combined_dot", lambda _, *leaves, tree: _in_steps(*leaves, tree=tree)
)
combined_dot_p.def_abstract_eval(_types)
rules.def_batching(combined_dot_p, _batch)
ad.primitive_jvps[combined_dot_p] = _jvp
ad.primitive_transposes[combined_dot_p] = _transpose
