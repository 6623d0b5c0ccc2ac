"""The primitive for a recipe's derivative: the linear map from dlhs and drhs to dy.

Forward mode runs it as it stands. Its transpose quantizes dy, and makes the gradient products
dgrad and wgrad. The gradient of lhs contracts N; that of rhs contracts M. Weights that share an lhs
have a dy and a wgrad each, and their dgrads are the terms of one product.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

from jaxmma._src.core import seeds
from jaxmma._src.core.groups import Groups, padded_values
from jaxmma._src.core.hidden import Hidden
from jaxmma._src.core.operand import Operand
from jaxmma._src.core.product import Product, Side
from jaxmma._src.mesh import explicit
from jaxmma._src.primitives import dot, rules
from jaxmma._src.primitives.gather import Combination, Copies, columns, padded_columns
from jaxmma._src.primitives.recipe_params import RecipeParams, Rounding, Roundings
from jaxmma._src.primitives.rules import Aval, Axes, MeshAxes, Tangent, Tree
from jaxmma._src.primitives.sample import sample_seed
from jaxmma._src.primitives.transposed import dequantize_transposed

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Saved:
    """What the forward pass keeps for the derivative of the product with one weight.

    Attributes:
      residuals: For each side that has a gradient, the other operand: as it was stored, or else
        quantized along its rows. A ragged lhs then has its groups padded, unless the recipe
        `keeps_rows` as they came.
      keyed: Whether the seed is the caller's. If not, a sample of dy joins it.
      shape: That of y.
    """

    residuals: dict[Side, Operand]
    groups: Groups | None
    seed: jax.Array | None
    keyed: bool = dataclasses.field(metadata=_STATIC)
    shape: tuple[int, ...] = dataclasses.field(metadata=_STATIC)
    params: RecipeParams = dataclasses.field(metadata=_STATIC)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LinearMap:
    """The primitive's arguments. None is a tangent of zero.

    Attributes:
      drhs: One for each weight, as in `saved`.
      halves: The results of two weights that are gated. There is then one dy, the hidden layer's.
      combination: What adds up the rows of one ragged result. dy is then that of the tokens.
    """

    dlhs: jax.Array | None
    drhs: tuple[jax.Array | None, ...]
    saved: tuple[Saved, ...]
    halves: Hidden | None = None
    combination: Combination | None = None

    @property
    def weights(self) -> list[tuple[dict[Side, Any], Saved]]:
        """For each weight, the tangents of the sides that have one, and what was saved."""
        pairs = (zip(Side, (self.dlhs, own), strict=True) for own in self.drhs)
        changes = ({side: x for side, x in pair if x is not None} for pair in pairs)
        return list(zip(changes, self.saved, strict=True))

    def cotangent_of_results(self, dy: jax.Array) -> Hidden | Copies:
        """That of the products' results, from that of what gates or combines them."""
        if self.halves is not None:
            return dataclasses.replace(self.halves, cotangent=dy)
        own = self.combination
        assert own is not None
        return Copies(dy[0], own.routing, own.weights, own.native)


def bind_recipe_tangent(linear_map: LinearMap) -> list[jax.Array]:
    """The tangent of each result."""
    leaves, tree = jax.tree.flatten(linear_map)
    dys: list[jax.Array] = recipe_tangent_p.bind(*leaves, tree=tree)
    return dys


def _types(*leaves: Aval, tree: Tree) -> list[Aval]:
    linear_map: LinearMap = tree.unflatten(leaves)
    saved = linear_map.saved[:1] if linear_map.halves else linear_map.saved
    if (combination := linear_map.combination) is not None:
        shape = 1, combination.weights.shape[0], saved[0].shape[2]
        return [rules.result_type(shape, saved[0].params.dtype)]
    return [rules.result_type(own.shape, own.params.dtype) for own in saved]


def _term(side: Side, change: jax.Array, saved: Saved) -> jax.Array:
    """One side's tangent, unrounded, times the residual that its gradient product uses."""
    params, groups, other = saved.params, saved.groups, saved.residuals[side]
    tolerance, hadamard = params.tolerance_of(None, None), params.hadamards(side)[1]
    if params.constant is None and groups is not None and side is Side.RHS:
        if not params.keeps_rows:
            values = padded_values(other, groups)
            if hadamard is not None:  # It mixed padded rows, which the result does not have.
                values, hadamard = hadamard.transposed(values, -2, groups.padded_rows), None
            other = Operand(groups.unpad_groups(values[0])[None])
    elif params.constant is None:
        other = dequantize_transposed(other, tolerance, params.unpinned, params.layouts[side.other])
    mn_major = params.transposed[side] if groups is not None and side is Side.RHS else None
    own = Operand(change.mT if params.transposed[side] else change, mn_major=mn_major)
    lhs, rhs = (own, other) if side is Side.LHS else (other, own)
    product = Product(lhs, rhs, tolerance, np.dtype(np.float32), groups)
    term, axis = dot.bind_dot(product, params.unpinned, params.layouts), side.gradient_axis
    return term if hadamard is None else hadamard.transposed(term, axis, saved.shape[axis])


def _tangent(*leaves: jax.Array, tree: Tree) -> list[jax.Array]:
    linear_map: LinearMap = tree.unflatten(explicit.without_explicit_types(leaves))
    dys, halves = [], linear_map.halves
    for changes, saved in linear_map.weights:
        terms = (_term(side, change, saved) for side, change in changes.items())
        dys.append(sum(terms, start=jnp.zeros(saved.shape, jnp.float32)).astype(saved.params.dtype))
    if linear_map.combination is not None:
        return [linear_map.combination.add_up(dys[0][0])[None]]
    return [jax.jvp(halves.combine, [halves.gate, halves.up], dys)[1]] if halves else dys


def _gradient(
    side: Side, terms: Sequence[tuple[Operand, Saved]], dtype: np.dtype[Any]
) -> jax.Array:
    """One gradient product, over some weights. Each dy's K is the axis that it contracts."""
    params, groups = terms[0][1].params, terms[0][1].groups
    dy_layout, other_layout, layout = dot.gradient_layouts(params.layouts, side)
    pairs = [(dy, saved.residuals[side]) for dy, saved in terms]
    if groups is not None:
        groups = groups.along(k_grouped=side is Side.RHS, unpadded=params.keeps_rows)
        if groups.unpadded:
            pairs = [(dy, columns(other)) for dy, other in pairs]
    other_side = Side.LHS if params.transposed[side] else Side.RHS
    transposed_side = exclusive_side = None
    if params.constant is None:
        other_layout = other_layout.mT
        exclusive_side = other_side if side is Side.LHS else None  # Wgrads share their lhs.
    elif groups is not None and groups.k_grouped:
        pairs = [(dy, padded_columns(other, groups)) for dy, other in pairs]
        other_layout = other_layout.mT
    else:  # A stored operand still has the forward product's K last.
        transposed_side = other_side

    # The order of the two gives the gradient its operand's axes.
    layouts = dy_layout, other_layout, layout
    if params.transposed[side]:
        pairs, layouts = [(other, dy) for dy, other in pairs], (other_layout, dy_layout, layout.mT)
    formats = params.recipe.gradients, params.format(side.other, saved=True)
    tolerance = params.tolerance_of(*formats)
    rest, sums_batch = tuple(pairs[1:]), params.joins_batch and side is Side.RHS
    product = Product(*pairs[0], tolerance, dtype, groups, terms=rest, sums_batch=sums_batch)
    implementation = params.or_xla(params.unpinned, groups, *formats)
    return dot.bind_dot(product, implementation, layouts, transposed_side, exclusive_side)


def _unknown(changes: Mapping[Side, object]) -> list[Side]:
    return [side for side, x in changes.items() if ad.is_undefined_primal(x)]


def _roundings(dy: jax.Array, sides: Iterable[Side], saved: Saved) -> Roundings:
    """How dy is quantized for these sides' gradient products."""
    params = saved.params
    format, sharing = params.recipe.gradients, params.sharing(dy, saved.groups, square=False)
    return {s.gradient_axis: Rounding(format, params.hadamards(s)[1], sharing) for s in sides}


def _quantized_cotangent(dy: Tangent, sides: Iterable[Side], saved: Saved) -> dict[int, Operand]:
    params, groups, seed = saved.params, saved.groups, saved.seed
    if isinstance(dy, ad.Zero):
        return {}
    if seed is not None:
        seed = seed if saved.keyed else seed + sample_seed(dy, params.layouts[2], groups)
        seed = seeds.for_both_axes(seed, saved.shape[0])
    return params.operands_along(dy, _roundings(dy, sides, saved), params.layouts[2], groups, seed)


def _quantized_cotangents(
    cotangents: Sequence[Tangent], linear_map: LinearMap
) -> list[dict[int, Operand]]:
    """Each weight's dy, along the axes that its gradient products contract. Zero has none."""
    sides = [_unknown(changes) for changes, _ in linear_map.weights]
    if linear_map.halves or linear_map.combination:
        (dy,), saved = cotangents, linear_map.saved[0]
        if isinstance(dy, ad.Zero):
            return [{} for _ in sides]
        source, params = linear_map.cotangent_of_results(dy), saved.params
        roundings = _roundings(dy, itertools.chain(*sides), saved)
        if not params.is_stochastic and (
            fused := params.hidden_along(source, roundings, params.layouts[2], saved.groups)
        ):
            return fused
        cotangents = source.values()
    return list(map(_quantized_cotangent, cotangents, sides, linear_map.saved))


def _transpose(
    cotangents: Sequence[Tangent], *leaves: jax.Array, tree: Tree
) -> list[jax.Array | None]:
    linear_map: LinearMap = tree.unflatten(explicit.without_explicit_types(leaves))
    dgrad_terms: list[tuple[Operand, Saved]] = []
    gradients: list[Any] = []  # Of the unknown arguments. None is zero.
    quantized = _quantized_cotangents(cotangents, linear_map)
    for along, (changes, saved) in zip(quantized, linear_map.weights, strict=True):
        if along and Side.LHS in _unknown(changes):
            dgrad_terms.append((along[Side.LHS.gradient_axis], saved))
        if Side.RHS in _unknown(changes):
            dy, dtype = along.get(Side.RHS.gradient_axis), changes[Side.RHS].aval.dtype
            gradients.append(dy and _gradient(Side.RHS, [(dy, saved)], dtype))
    dlhs: Any = linear_map.dlhs
    if ad.is_undefined_primal(dlhs):
        dgrad = _gradient(Side.LHS, dgrad_terms, dlhs.aval.dtype) if dgrad_terms else None
        gradients.insert(0, dgrad)
    return rules.for_unknowns(leaves, gradients)


def _batch(
    args: Sequence[jax.Array], axes: Axes, mesh_axes: MeshAxes, *, tree: Tree
) -> rules.Batched:
    layouts = tree.unflatten(args).saved[0].params.layouts
    steps = functools.partial(_tangent, tree=tree)
    return rules.batch_through(steps, args, axes, mesh_axes, layouts)


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[Tangent], *, tree: Tree
) -> rules.Derivative:
    return rules.jvp_through(functools.partial(_tangent, tree=tree), primals, tangents)


recipe_tangent_p = rules.define(
    "jaxmma_recipe_tangent", lambda _, *leaves, tree: _tangent(*leaves, tree=tree)
)
recipe_tangent_p.def_abstract_eval(_types)
rules.def_batching(recipe_tangent_p, _batch)
ad.primitive_jvps[recipe_tangent_p] = _jvp
ad.primitive_transposes[recipe_tangent_p] = _transpose
