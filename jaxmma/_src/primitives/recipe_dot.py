"""The primitive for a product under a recipe, dense or ragged: y = Q(lhs) @ Q(rhs)^T.

Its derivative is straight-through. Rounding counts as the identity, so

    dy = dlhs @ Q(rhs)^T + Q(lhs) @ drhs^T.

The gradients contract the operands' rows, and blocks must run along what is contracted. So the JVP
saves each operand quantized along its rows, from the same read as the forward product's, and hands
these *residuals* to the linear map in `recipe_tangent.py`. A `custom_vjp` would have no forward
mode, and under `vmap` it would make a weight gradient for each example.
"""

import dataclasses
import functools
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jaxmma._src.backends import planner
from jaxmma._src.backends.debug import Pin
from jaxmma._src.backends.target import Target
from jaxmma._src.backends.xla.epilogue import apply_epilogue
from jaxmma._src.core.epilogue import Epilogue
from jaxmma._src.core.formats import has_independent_rows, has_local_scales
from jaxmma._src.core.groups import Groups, select_rows
from jaxmma._src.core.hadamard import Unrotated
from jaxmma._src.core.hidden import Hidden
from jaxmma._src.core.operand import Operand
from jaxmma._src.core.product import Pending, Product, Side
from jaxmma._src.mesh import explicit
from jaxmma._src.primitives import batching, dot, joining, rules
from jaxmma._src.primitives.gather import Copies, copy_tokens
from jaxmma._src.primitives.recipe_params import RecipeParams, Rounding, longest_block
from jaxmma._src.primitives.recipe_tangent import LinearMap, Saved, bind_recipe_tangent
from jaxmma._src.primitives.rules import Aval, Axes, Layouts, MeshAxes, Tangent, Tree
from jaxmma._src.primitives.sample import sample_seed
from jaxmma._src.primitives.served_gate import ServedGate, with_hidden_from


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RecipeProduct:
    """A product whose plain operands are still to be quantized.

    Attributes:
      groups: For a ragged product, those of the rows of lhs.
      seed: The caller's, for stochastic gradients. Without one, it comes from the data.
      siblings: As in a `Product`. They came as rhs did, so the same `params` describe them.
      quantized_lhs: What quantizing lhs along K gives, from a caller that has it more cheaply.
      source: What lhs was computed from, for a kernel that does so as it reads. Then nothing else
        computes lhs, which still carries the derivative.
    """

    lhs: Operand
    rhs: Operand
    groups: Groups | None
    seed: jax.Array | None
    params: RecipeParams = dataclasses.field(metadata={"static": True})
    siblings: tuple[Operand, ...] = ()
    epilogue: Epilogue = dataclasses.field(default_factory=Epilogue)
    quantized_lhs: Operand | None = None
    source: Hidden | Copies | Unrotated | ServedGate | None = None

    @property
    def weights(self) -> tuple[Operand, ...]:
        return self.rhs, *self.siblings

    @property
    def operands(self) -> tuple[Operand, Operand]:
        return self.lhs, self.rhs

    @property
    def implementation(self) -> str | Pin | None:
        params = self.params
        return params.or_xla(params.implementation, self.groups, *map(params.format, Side))

    def groups_of(self, side: Side) -> Groups | None:
        return self.groups if side is Side.LHS else None

    def keeps_rows(self, side: Side) -> bool:
        """Whether a side is ragged, and its residual is the operand as it came."""
        return self.groups_of(side) is not None and self.params.keeps_rows


def bind_recipe_dots(product: RecipeProduct) -> list[jax.Array]:
    """Returns [batch, M, N] for each weight, or one for two that are gated."""
    leaves, tree = jax.tree.flatten(product)
    results: list[jax.Array] = recipe_dot_p.bind(*leaves, tree=tree, layouts=product.params.layouts)
    return results


def bind_recipe_dot(product: RecipeProduct) -> jax.Array:
    """As `bind_recipe_dots`, for a product with one result."""
    (out,) = bind_recipe_dots(product)
    return out


def forward(
    product: RecipeProduct, wanted: Sequence[Collection[Side]] = ()
) -> tuple[Product, list[dict[Side, Operand]]]:
    """The quantized product, and what its gradients need.

    For each weight, `wanted` has the sides whose gradient is wanted, and the result has the other
    side's residual for each of them.
    """
    params, wanted = product.params, wanted or [()] * len(product.weights)
    saves_lhs = any(Side.RHS in sides for sides in wanted)
    lhs, lhs_residual = _quantized(product, Side.LHS, product.lhs, saves_lhs)
    weights, residuals = [], []
    for weight, sides in zip(product.weights, wanted, strict=True):
        rhs, rhs_residual = _quantized(product, Side.RHS, weight, Side.LHS in sides)
        weights.append(rhs)
        residuals.append({side: (rhs_residual, lhs_residual)[side] for side in sides})
    rest = product.groups, _pending(product), product.epilogue, tuple(weights[1:])
    return Product(lhs, weights[0], params.tolerance, params.dtype, *rest), residuals


def _quantized(
    product: RecipeProduct, side: Side, operand: Operand, saves: bool
) -> tuple[Operand, Operand]:
    """An operand along K, and as a residual. That is the operand as it came, unless it `saves`."""
    params = product.params
    if side is params.constant:
        return operand, operand
    k, rows = params.k_axis(side), params.rows_axis(side)
    given = product.quantized_lhs if side is Side.LHS else None
    sharing = functools.partial(params.sharing, operand.data, product.groups)
    roundings: dict[int, Rounding] = {}
    if given is None:
        # Examples that `vmap` has stacked share no scale.
        square = params.is_weight(side) and params.stacked[side] == 1
        roundings[k] = Rounding(params.format(side), None, sharing(square))
    if saves and not product.keeps_rows(side):
        hadamard = params.hadamards(side.other)[0]
        roundings[rows] = Rounding(params.format(side, saved=True), hadamard, sharing(square=True))
    groups, stacked = product.groups_of(side), {k: params.stacked[side]}
    options, fused = (roundings, params.layout(side), groups), None
    if side is Side.LHS and isinstance(product.source, Hidden | Copies):
        fused = params.hidden_along(product.source, *options)
    along = fused[0] if fused else params.operands_along(operand.data, *options, stacked=stacked)
    if side is Side.RHS and product.groups is not None:
        along = {
            axis: dataclasses.replace(own, mn_major=axis == -2) if own.is_plain else own
            for axis, own in along.items()
        }
    return given or along[k], along.get(rows, operand)


def quantized_once(params: RecipeParams, copies: Copies, groups: Groups) -> Operand | None:
    """Quantizes the tokens before they are copied, unless a scale depends on an expert's others."""
    format = params.format(Side.LHS)
    if format is None or not has_independent_rows(format):
        return None
    x, routing = copies.x[None], copies.routing
    rounding = Rounding(format, sharing=params.sharing(x, groups, square=False))
    tokens = params.operands_along(x, {-1: rounding}, params.layout(Side.LHS), None)
    return select_rows(tokens[-1], lambda leaf: copy_tokens(routing, leaf[0], copies.native)[None])


def _pending(product: RecipeProduct) -> Pending | None:
    """The plain operand beside a stored one, if a kernel could rotate or quantize it."""
    params = product.params
    if params.constant is None:
        return None
    side = params.constant.other
    format, x = params.format(side), product.operands[side].data
    spec = None if format is None else params.spec(Rounding(format), -1)
    if product.groups is not None:
        # Rows that were quantized before they were copied stay so.
        is_new = side is Side.LHS and product.quantized_lhs is None and not product.groups.k_grouped
        is_local = format is not None and has_local_scales(format) and has_independent_rows(format)
        if not (is_new and is_local) or isinstance(product.source, Unrotated):
            return None
    if isinstance(product.source, Unrotated):
        return Pending(side, product.source.values, spec, product.source.size)
    if spec is None or (params.stacked[side] > 1 and not has_independent_rows(format)):
        return None
    return Pending(side, x.mT if params.transposed[side] else x, spec)


def result_types(product: RecipeProduct) -> list[Aval]:
    (m_axis, n_axis), shape = map(product.params.rows_axis, Side), product.lhs.shape
    weights = product.weights[:1] if product.epilogue.gated else product.weights
    dtype = product.params.dtype
    return [rules.result_type((shape[0], shape[m_axis], w.shape[n_axis]), dtype) for w in weights]


def _gate(source: ServedGate, down: RecipeProduct) -> RecipeProduct:
    """The product before `down`."""
    (gate, up), epilogue = source.weights, Epilogue(activation=source.activation, gated=True)
    params = dataclasses.replace(down.params, dtype=source.x.dtype)
    rows, quantized = source.x, None
    if source.routing is not None and down.groups is not None:
        copies = Copies(source.x[0], source.routing, None, params.implementation != planner.XLA)
        (rows,), quantized = copies.values(), quantized_once(params, copies, down.groups)
    return RecipeProduct(Operand(rows), gate, down.groups, None, params, (up,), epilogue, quantized)


def _lower(target: Target, *leaves: jax.Array, tree: Tree, layouts: Layouts) -> Sequence[jax.Array]:
    def run(*leaves: jax.Array) -> list[jax.Array]:
        product: RecipeProduct = tree.unflatten(leaves)
        quantized, implementation = forward(product)[0], product.implementation
        if isinstance(product.source, ServedGate) and not product.params.joins_batch:
            gate = forward(_gate(product.source, product))[0]
            quantized = with_hidden_from(target, gate, quantized, implementation)
        return dot.run_product(target, quantized, implementation)

    if tree.unflatten(leaves).params.constant is None:
        return run(*leaves)
    return rules.without_dead_code(run, *leaves)  # The kernel may have read `pending`.


def _expand(*leaves: jax.Array, tree: Tree, layouts: Layouts) -> list[jax.Array]:
    product: RecipeProduct = tree.unflatten(leaves)
    exclusive = Side.RHS if product.params.constant is None else None
    return dot.bind_dots(forward(product)[0], product.implementation, layouts, None, exclusive)


def _in_steps(*leaves: jax.Array, tree: Tree) -> list[jax.Array]:
    """The same results with the epilogue apart or, if there is none, each weight apart."""
    product: RecipeProduct = tree.unflatten(leaves)
    if product.epilogue.is_empty:
        parts = (dataclasses.replace(product, rhs=rhs, siblings=()) for rhs in product.weights)
        return list(map(bind_recipe_dot, parts))
    sums = bind_recipe_dots(dataclasses.replace(product, epilogue=Epilogue()))
    finish = functools.partial(apply_epilogue, dtype=product.params.dtype)
    if product.epilogue.activation is not None:  # Its derivative then keeps only the sums.
        finish = jax.checkpoint(finish)  # type: ignore[assignment]
    return finish(product.epilogue, product.groups, sums)


def _with_batch_joined(*leaves: jax.Array, tree: Tree) -> list[jax.Array]:
    product: RecipeProduct = tree.unflatten(leaves)
    params = dataclasses.replace(product.params, joins_batch=False)
    joined = dataclasses.replace(
        product, lhs=joining.into_rows(product.lhs), params=params, source=None
    )
    return [out.reshape(*product.lhs.shape[:2], out.shape[2]) for out in bind_recipe_dots(joined)]


def _batch(
    args: Sequence[jax.Array], axes: Axes, mesh_axes: MeshAxes, *, tree: Tree, layouts: Layouts
) -> rules.Batched:
    product: RecipeProduct = tree.unflatten(args)
    params, size = product.params, rules.mapped_size(args, axes)
    lhs, rhs, groups, seeds, siblings, epilogue, *_ = batching.fields(tree, args, axes)
    weights = [rhs, *batching.fields(siblings.tree, siblings.leaves, siblings.axes)]
    maps_weights = any(weight.is_mapped for weight in weights)
    seed = jnp.sum(seeds.value, dtype=jnp.uint32) if seeds.is_mapped else product.seed
    if not (lhs.is_mapped or maps_weights or groups.is_mapped or epilogue.is_mapped):
        results = bind_recipe_dots(dataclasses.replace(product, seed=seed))
        return results, [None] * len(results)

    if isinstance(product.source, ServedGate) and not lhs.is_mapped:  # One gate serves them all.
        own, tree = jax.tree.flatten(dataclasses.replace(product, source=None))
        return _batch(own, axes[: len(own)], mesh_axes, tree=tree, layouts=layouts)

    if params.joins_batch:
        steps = functools.partial(_with_batch_joined, tree=tree)
        return rules.batch_through(steps, args, axes, mesh_axes, layouts)

    # A layer stays whole only where its examples become more rows.
    is_layer = bool(product.siblings) or not product.epilogue.is_empty
    has_residual, is_ragged = product.epilogue.residual is not None, product.groups is not None
    if is_layer and (maps_weights or epilogue.is_mapped or has_residual or is_ragged):
        steps = functools.partial(_in_steps, tree=tree)
        return rules.batch_through(steps, args, axes, mesh_axes, layouts)

    independent = [has_independent_rows(params.format(side)) for side in Side]
    if product.groups is None:
        # Matrices that share no scale are taken apart again, which needs their rows in order.
        unit = longest_block(params.recipe) if all(independent) else None
        options = size, mesh_axes, layouts, params.transposed, unit
        each = [batching.join_dense(lhs, weight, *options) for weight in weights]
    elif rhs.is_mapped or not independent[Side.LHS]:
        return rules.one_at_a_time(recipe_dot_p, args, axes, tree=tree, layouts=layouts)
    else:
        each = [batching.join_groups(lhs, rhs, groups, size, mesh_axes, layouts)]
    joined = each[0]
    stacked = tuple(params.stacked[side] * joined.stacked[side] for side in Side)
    params = dataclasses.replace(params, stacked=stacked, layouts=joined.layouts)
    rest = product.siblings, product.epilogue
    results = bind_recipe_dots(
        RecipeProduct(joined.lhs, joined.rhs, joined.groups, seed, params, *rest)
    )
    restored = [own.restore(out) for own, out in zip(each, results, strict=False)]
    return restored, [joined.axis] * len(results)


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[Tangent], *, tree: Tree, layouts: Layouts
) -> rules.Derivative:
    product: RecipeProduct = tree.unflatten(primals)
    if not product.epilogue.is_empty:
        return rules.jvp_through(functools.partial(_in_steps, tree=tree), primals, tangents)
    results, linear_map = linearize(product, tree.unflatten(tangents))
    if linear_map is None:
        return results, list(map(rules.zero_tangent, results))
    return results, bind_recipe_tangent(linear_map)


def linearize(
    product: RecipeProduct, changes: RecipeProduct
) -> tuple[list[jax.Array], LinearMap | None]:
    """For a product with no epilogue: its results, and the map from `changes` to their tangents."""
    params = product.params

    def moving(side: Side, change: Tangent) -> jax.Array | None:
        return None if side is params.constant or isinstance(change, ad.Zero) else change

    dlhs = moving(Side.LHS, changes.lhs.data)
    drhs = [moving(Side.RHS, weight.data) for weight in changes.weights]
    wanted = [[side for side in Side if (dlhs, own)[side] is not None] for own in drhs]
    if params.constant is None:
        quantized, residuals = forward(product, wanted)
        results = dot.bind_dots(quantized, product.implementation, params.layouts, None, Side.RHS)
    else:  # The stored operand is the residual, so a kernel may still quantize the other.
        is_gate = isinstance(product.source, ServedGate)  # A derivative computes it in steps.
        results = bind_recipe_dots(
            dataclasses.replace(product, source=None) if is_gate else product
        )
        stored = [(product.lhs, weight)[params.constant] for weight in product.weights]
        residuals = list(map(dict.fromkeys, wanted, stored))
    if not any(wanted):
        return results, None
    shapes = (out.shape for out in results)
    saved = tuple(map(functools.partial(_saved, product), product.weights, residuals, shapes))
    return results, LinearMap(dlhs, tuple(drhs), saved)


def _saved(
    product: RecipeProduct, rhs: Operand, residuals: dict[Side, Operand], shape: tuple[int, ...]
) -> Saved:
    params, typed = product.params, {}
    for side, residual in residuals.items():
        layout = params.layouts[side.other]
        is_transposed = params.constant is None and not product.keeps_rows(side.other)
        layout = layout.mT if is_transposed else layout
        typed[side] = explicit.with_explicit_types(residual, layout)
    seed, keyed = product.seed, product.seed is not None
    if params.is_stochastic and not keyed:
        lhs_seed, rhs_seed = (
            sample_seed(operand.data, params.layout(side), product.groups_of(side))
            for side, operand in zip(Side, (product.lhs, rhs), strict=True)
        )
        seed = lhs_seed + rhs_seed
    return Saved(typed, product.groups, seed, keyed, shape, params)


def _transpose(
    cotangents: Sequence[Tangent], *leaves: jax.Array, tree: Tree, layouts: Layouts
) -> list[jax.Array | None]:
    """For `jax.linear_transpose`. A side's gradient does not depend on it, so zero stands in."""
    if all(isinstance(dy, ad.Zero) for dy in cotangents):
        return [None] * len(leaves)
    layer: RecipeProduct = tree.unflatten(leaves)
    if layer.source is not None:  # Its leaves come last.
        own, tree = jax.tree.flatten(dataclasses.replace(layer, source=None))
        gradients = _transpose(cotangents, *own, tree=tree, layouts=layouts)
        return gradients + [None] * (len(leaves) - len(own))
    linear_in = layer.operands[: 1 if layer.siblings else 2] if layer.epilogue.is_empty else ()
    _, unknown = dot.linear_side(linear_in, leaves)

    def product(x: jax.Array) -> list[jax.Array]:
        known = (x if ad.is_undefined_primal(leaf) else leaf for leaf in leaves)
        return bind_recipe_dots(tree.unflatten(known))

    _, pull_back = jax.vjp(product, ad.instantiate_zeros(ad.Zero(unknown)))
    return rules.for_unknowns(leaves, pull_back(list(map(ad.instantiate_zeros, cotangents))))


recipe_dot_p = rules.define("jaxmma_recipe_dot", _lower, expand=_expand)
recipe_dot_p.def_abstract_eval(lambda *leaves, tree, layouts: result_types(tree.unflatten(leaves)))
rules.def_batching(recipe_dot_p, _batch)
ad.primitive_jvps[recipe_dot_p] = _jvp
ad.primitive_transposes[recipe_dot_p] = _transpose
