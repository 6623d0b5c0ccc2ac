"""The primitive for the canonical product, dense or ragged. It takes the leaves of a `Product`.

Its derivative: y = lhs @ rhs^T is linear in each plain operand, and a quantized one is a constant,
so dy = dlhs @ rhs^T + lhs @ drhs^T. Both terms are this primitive again. Their transposes give the
gradients dlhs = dy @ rhs, which contracts N, and drhs = dy^T @ lhs, which contracts M.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import TypedDict, Unpack

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jaxmma._src.backends import planner
from jaxmma._src.backends.cuda import availability, sm80
from jaxmma._src.backends.debug import Pin
from jaxmma._src.backends.target import Target
from jaxmma._src.backends.xla import few_rows
from jaxmma._src.backends.xla.dot import xla_dot
from jaxmma._src.backends.xla.epilogue import add_terms, apply_epilogue
from jaxmma._src.backends.xla.tile_loop import loop_over_tiles
from jaxmma._src.core.groups import Groups, padded_values
from jaxmma._src.core.operand import Operand
from jaxmma._src.core.product import Product, Side
from jaxmma._src.mesh import explicit
from jaxmma._src.mesh.partition import Partition
from jaxmma._src.primitives import batching, joining, rules
from jaxmma._src.primitives.gather import columns, padded_columns
from jaxmma._src.primitives.partition import product as product_sharding
from jaxmma._src.primitives.rules import UNPLACED, Aval, Axes, Layouts, MeshAxes, Tangent, Tree
from jaxmma._src.primitives.transposed import dequantize_transposed


class _Params(TypedDict):
    tree: Tree
    implementation: str | Pin | None
    layouts: Layouts
    transposed_side: Side | None
    exclusive_side: Side | None


def bind_dots(
    product: Product,
    implementation: str | Pin | None,
    layouts: Layouts = UNPLACED,
    transposed_side: Side | None = None,
    exclusive_side: Side | None = None,
) -> list[jax.Array]:
    """The product's results. `layouts` are those of each lhs, each rhs and each result.

    A `transposed_side` is [batch, K, rows], as is its layout. Transposing a quantized operand
    dequantizes it, so that waits until a device has gathered its share. An `exclusive_side` was
    quantized for this product alone.
    """
    if transposed_side is not None and product.operands[transposed_side].is_plain:
        product, layouts = _with_k_last(product, implementation, layouts, transposed_side)
        transposed_side = None
    leaves, tree = jax.tree.flatten(product)
    results: list[jax.Array] = scaled_dot_p.bind(
        *leaves,
        tree=tree,
        implementation=implementation,
        layouts=layouts,
        transposed_side=transposed_side,
        exclusive_side=exclusive_side,
    )
    return results


def bind_dot(
    product: Product,
    implementation: str | Pin | None,
    layouts: Layouts = UNPLACED,
    transposed_side: Side | None = None,
    exclusive_side: Side | None = None,
) -> jax.Array:
    """As `bind_dots`, for a product with one result."""
    (out,) = bind_dots(product, implementation, layouts, transposed_side, exclusive_side)
    return out


def unpinned(implementation: str | Pin | None) -> str | None:
    """A pinned kernel is for the forward product alone."""
    return None if isinstance(implementation, Pin) else implementation


def _with_k_last(
    product: Product, implementation: str | Pin | None, layouts: Layouts, side: Side | None
) -> tuple[Product, Layouts]:
    if side is None:
        return product, layouts
    layouts = tuple(each.mT if index == side else each for index, each in enumerate(layouts))
    options = product.tolerance, unpinned(implementation), layouts[side]
    return product.map_side(side, lambda x: dequantize_transposed(x, *options)), layouts


def _from_parts(product: Product, sums: Sequence[jax.Array]) -> list[jax.Array]:
    sums = [add_terms(sums)] if product.terms else sums
    return apply_epilogue(product.epilogue, product.groups, sums, product.dtype)


def _in_steps(*leaves: jax.Array, **params: Unpack[_Params]) -> list[jax.Array]:
    """The same results from transposes, simple products and an epilogue, which have rules."""
    product, implementation = params["tree"].unflatten(leaves), params["implementation"]
    product, layouts = _with_k_last(
        product, implementation, params["layouts"], params["transposed_side"]
    )
    product, restore = joining.join_batch(product)
    sums = [bind_dot(part, implementation, layouts) for part in product.parts(product.dtype)]
    return list(map(restore, _from_parts(product, sums)))


def _types(*leaves: Aval, **params: Unpack[_Params]) -> list[Aval]:
    product: Product = params["tree"].unflatten(leaves)
    m_axis, n_axis = (2 if side is params["transposed_side"] else 1 for side in Side)
    batch, m = product.shape[0], product.lhs.shape[m_axis]
    weights = product.weights[:1] if product.epilogue.gated else product.weights
    return [rules.result_type((batch, m, w.shape[n_axis]), product.dtype) for w in weights]


def run_product(
    target: Target, product: Product, implementation: str | Pin | None
) -> list[jax.Array]:
    """Plans one device's product, and emits one kernel for it, or one for each part."""
    product, restore = joining.join(product)
    return list(map(restore, _run_joined(target, product, implementation)))


def _run_joined(
    target: Target, product: Product, implementation: str | Pin | None
) -> list[jax.Array]:
    if product.is_simple:
        return [_run_simple(target, product, implementation)]
    # Between two GPU kernels, float32 sums would cost more time than they gain in accuracy.
    parts = product.parts(product.dtype if target.platform == "cuda" else jnp.float32)
    if not (any(map(_is_empty, parts)) or _is_planned_by_tile(target, product)):
        plan = planner.choose(product, target, implementation)
        kernel = planner.KERNELS.get(plan.kernel)
        fusion = kernel.fusion if kernel is not None and kernel.fuses(product) else None
        if fusion is not None and fusion.has_variant(product, plan._variant):
            _warn_of_missing_build(target, implementation)
            return list(fusion.run(product, plan._variant))
    return _from_parts(product, [_run_simple(target, part, implementation) for part in parts])


def _is_empty(product: Product) -> bool:
    return 0 in (*product.shape, product.k)


def _is_planned_by_tile(target: Target, product: Product) -> bool:
    return product.groups is not None and target.platform == "cpu"


def _warn_of_missing_build(target: Target, implementation: str | Pin | None) -> None:
    if implementation is None and (fix := availability.missing_build(target)):
        planner.warn_slow_path(fix)


def _reads_unpadded(target: Target, product: Product, implementation: str | Pin | None) -> bool:
    if _is_planned_by_tile(target, product):
        return False
    kernel = planner.KERNELS.get(planner.choose(product, target, implementation).kernel)
    return kernel is not None and kernel.reads_unpadded(product)


def _run_simple(target: Target, product: Product, implementation: str | Pin | None) -> jax.Array:
    if product.is_unpadded and not _reads_unpadded(target, product, implementation):
        product = joining.with_padded_groups(product)
    if not _is_planned_by_tile(target, product):
        plan = planner.choose(product, target, implementation)
        _warn_of_missing_build(target, implementation)
        fix = sm80.slow_path(plan.kernel, product, target)
        if fix and not isinstance(implementation, Pin):
            planner.warn_slow_path(fix)
        if plan.kernel != planner.XLA and not _is_empty(product):
            return planner.KERNELS[plan.kernel].run(product, plan._variant)
        implementation = planner.XLA
    if _is_empty(product):
        return jnp.zeros(product.shape, product.dtype)
    if product.groups is None:
        return xla_dot(product, target.platform)
    if target.platform != "cpu" and few_rows.suits(product):
        return few_rows.sum_along_k(product)
    return loop_over_tiles(product, functools.partial(bind_dot, implementation=implementation))


def _lower(target: Target, *leaves: jax.Array, **params: Unpack[_Params]) -> list[jax.Array]:
    product, implementation = params["tree"].unflatten(leaves), params["implementation"]
    product, _ = _with_k_last(product, implementation, params["layouts"], params["transposed_side"])
    return run_product(target, product, implementation)


def _partition(on_device: rules.OnDevice, *leaves: Aval, **params: Unpack[_Params]) -> Partition:
    def run_share(share: Product) -> Sequence[jax.Array]:
        leaves, tree = jax.tree.flatten(share)
        return on_device(*leaves, tree=tree)

    product: Product = params["tree"].unflatten(leaves)
    unreduced = params["layouts"][2].unreduced
    return product_sharding.partition(
        product, run_share, params["transposed_side"], unreduced, params["exclusive_side"]
    )


def _batch(
    args: Sequence[jax.Array], axes: Axes, mesh_axes: MeshAxes, **params: Unpack[_Params]
) -> rules.Batched:
    product: Product = params["tree"].unflatten(args)
    layouts, size = params["layouts"], rules.mapped_size(args, axes)
    lhs, rhs, groups, *_ = batching.fields(params["tree"], args, axes)
    example: Product = params["tree"].unflatten(batching.example_types(args, axes))
    joins_batch = example.sums_batch or example.shared_side is not None
    if params["transposed_side"] is not None or not product.is_simple or joins_batch:
        steps = functools.partial(_in_steps, **params)
        return rules.batch_through(steps, args, axes, mesh_axes, layouts)
    if product.groups is None:
        joined = batching.join_dense(lhs, rhs, size, mesh_axes, layouts)
    elif rhs.is_mapped or product.is_k_grouped:
        return rules.one_at_a_time(scaled_dot_p, args, axes, **params)
    else:
        joined = batching.join_groups(lhs, rhs, groups, size, mesh_axes, layouts)
    product = Product(joined.lhs, joined.rhs, product.tolerance, product.dtype, joined.groups)
    out = bind_dot(product, params["implementation"], joined.layouts)
    return [joined.restore(out)], [joined.axis]


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[Tangent], **params: Unpack[_Params]
) -> rules.Derivative:
    product: Product = params["tree"].unflatten(primals)
    if not product.is_simple:
        return rules.jvp_through(functools.partial(_in_steps, **params), primals, tangents)
    (out,) = scaled_dot_p.bind(*primals, **params)
    changes = params["tree"].unflatten(tangents).operands
    terms: list[jax.Array] = []
    for side, operand in zip(Side, product.operands, strict=True):
        if operand.is_plain and type(changes[side].data) is not ad.Zero:
            other = product.operands[side.other]
            saved = explicit.with_explicit_types(other, params["layouts"][side.other])
            term = product.with_operand(side, dataclasses.replace(operand, data=changes[side].data))
            leaves = jax.tree.leaves(term.with_operand(side.other, saved))
            terms += scaled_dot_p.bind(*leaves, **params)
    return [out], [functools.reduce(jnp.add, terms) if terms else rules.zero_tangent(out)]


def linear_side(operands: Sequence[Operand], leaves: Sequence[object]) -> tuple[Side, Aval]:
    """The side that a transpose is asked for, and the type of its array."""
    unknown = [leaf for leaf in leaves if isinstance(leaf, ad.UndefinedPrimal)]
    for side, operand in enumerate(operands):
        if len(unknown) == 1 and operand.is_plain and ad.is_undefined_primal(operand.data):
            return Side(side), unknown[0].aval
    raise TypeError(
        "a product can be transposed in one plain operand at a time, and is linear in nothing "
        "else; use jax.vjp for its derivative at a point"
    )


def gradient_layouts(layouts: Layouts, side: Side) -> Layouts:
    """For a side's gradient: the layouts of dy with that side's rows first, the other, and it."""
    return layouts[2].swapped_if(side.gradient_axis), layouts[side.other], layouts[side]


def _transpose(
    cotangents: Sequence[Tangent], *leaves: jax.Array, **params: Unpack[_Params]
) -> list[jax.Array | None]:
    if all(isinstance(dy, ad.Zero) for dy in cotangents):
        return [None] * len(leaves)
    forward: Product = params["tree"].unflatten(explicit.without_explicit_types(leaves))
    types = (x.aval if isinstance(x, ad.UndefinedPrimal) else x for x in leaves)
    shared_side = params["tree"].unflatten(types).shared_side
    side, unknown = linear_side(forward.operands if forward.is_simple else (), leaves)
    dy = ad.instantiate_zeros(cotangents[0])
    other, groups = forward.operands[side.other], forward.groups
    implementation = unpinned(params["implementation"])
    layouts = dy_layout, other_layout, layout = gradient_layouts(params["layouts"], side)

    def product(lhs: Operand, rhs: Operand, groups: Groups | None) -> Product:
        shared = side is shared_side
        return Product(lhs, rhs, forward.tolerance, unknown.dtype, groups, sums_batch=shared)

    if groups is not None and groups.k_grouped:  # The other's rows take their groups' dy.
        rows = other.data.mT
        if groups.is_padded:
            rows = groups.unpad_groups(padded_values(other, groups)[0])[None]
        matrices = Operand(dy if side is Side.LHS else dy.mT, mn_major=side is Side.RHS)
        layouts = other_layout.mT, dy_layout, layout.mT
        by_rows = product(Operand(rows), matrices, groups.along(False))
        found = Operand(bind_dot(by_rows, implementation, layouts))
        gradient = (padded_columns(found, groups) if groups.is_padded else columns(found)).data
    elif groups is not None and side is Side.RHS:  # Each matrix sums over its group's rows.
        wgrad = product(columns(Operand(dy)), columns(other), groups.along(True, unpadded=True))
        if forward.rhs.mn_major:  # It is written in the experts' order, so two transposes cancel.
            wgrad = dataclasses.replace(wgrad, lhs=wgrad.rhs, rhs=wgrad.lhs)
            gradient = bind_dot(wgrad, implementation, (other_layout.mT, dy_layout, layout.mT)).mT
        else:
            gradient = bind_dot(wgrad, implementation, (dy_layout, other_layout.mT, layout))
    else:
        gradient = bind_dot(
            product(Operand(dy if side is Side.LHS else dy.mT), other, groups),
            implementation,
            layouts,
            Side.RHS if params["transposed_side"] is None else None,
        )
    return rules.for_unknowns(leaves, [gradient])


scaled_dot_p = rules.define("jaxmma_scaled_dot", _lower, _partition)
scaled_dot_p.def_abstract_eval(_types)
rules.def_batching(scaled_dot_p, _batch)
ad.primitive_jvps[scaled_dot_p] = _jvp
ad.primitive_transposes[scaled_dot_p] = _transpose
