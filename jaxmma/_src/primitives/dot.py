"""The primitive for the canonical product. Its arguments are the leaves of two `Operand`s."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad, batching

from jaxmma._src.backends import plan, xla_dot
from jaxmma._src.backends.cuda import availability
from jaxmma._src.backends.kernel import Result
from jaxmma._src.backends.problem import Product, Tolerance
from jaxmma._src.backends.target import Target
from jaxmma._src.hooks import Pin
from jaxmma._src.operand import Operand
from jaxmma._src.primitives import rules
from jaxmma._src.primitives.turn import turned


def multiply(product: Product, implementation: str | Pin | None) -> Sequence[jax.Array]:
    """Returns the product, and the MX fold's [tiles, rescued]."""
    leaves, tree = jax.tree.flatten(product.operands)
    results: Sequence[jax.Array] = scaled_dot_p.bind(
        *leaves,
        tree=tree,
        tolerance=product.tolerance,
        dtype=product.dtype,
        implementation=implementation,
    )
    return results


def unpinned(implementation: str | Pin | None) -> str | None:
    return None if isinstance(implementation, Pin) else implementation


def result_types(shape: Sequence[int], dtype: np.dtype[Any]) -> list[Any]:
    return [rules.result_type(shape, dtype), rules.result_type((2,), jnp.int32)]


def _product(
    leaves: Sequence[Any], *, tree: Any, tolerance: Tolerance, dtype: np.dtype[Any], **_: Any
) -> Product:
    lhs, rhs = tree.unflatten(leaves)
    return Product(lhs, rhs, tolerance, dtype)


def _types(*leaves: Any, **params: Any) -> list[Any]:
    product = _product(leaves, **params)
    return result_types(product.shape, product.dtype)


def _lower(target: Target, *leaves: jax.Array, **params: Any) -> list[jax.Array]:
    product, implementation = _product(leaves, **params), params["implementation"]
    chosen = plan.choose(product, target, implementation)
    if implementation is None and (fix := availability.missing_build(target)):
        plan.warn_slow_path(fix)
    if 0 in (*product.shape, product.k):
        result = Result(jnp.zeros(product.shape, product.dtype))
    elif chosen.kernel == plan.XLA:
        result = Result(xla_dot.multiply(product, target.platform))
    else:
        result = plan.KERNELS[chosen.kernel].run(product, chosen._variant)
    return [result.out, jnp.zeros(2, jnp.int32) if result.tally is None else result.tally]


def join_mapped_axis(
    tree: Any,
    args: Sequence[jax.Array],
    axes: Sequence[int | None],
    transposed: Sequence[bool] = (False, False),
) -> tuple[list[Operand], int, tuple[int, ...]]:
    """The mapped axis joins the batch or, if the other operand is shared, the rows.

    A `transposed` operand is plain, and [batch, K, rows].

    Returns:
      The two operands, the place of the mapped axis in their product, and the shape that has it.
    """
    trees = tree.children()
    split = trees[0].num_leaves
    parts = [(args[:split], axes[:split]), (args[split:], axes[split:])]
    mapped = [any(axis is not None for axis in part_axes) for _, part_axes in parts]

    operands, rows = [], []
    for side, (leaves, leaf_axes) in enumerate(parts):
        leaves = rules.to_front(leaves, leaf_axes) if mapped[side] else leaves
        operand = trees[side].unflatten(leaves)
        batch = operand.shape[-3]
        rows.append(operand.shape[-1 if transposed[side] else -2])
        if mapped[side]:
            groups = [[1], [2], [3]]
            groups[0 if all(mapped) else 2 if transposed[side] else 1].insert(0, 0)
            operand = operand.with_leading_axis().canonical(*groups)
        operands.append(operand)

    axis = 0 if all(mapped) else 1 if mapped[0] else 2
    shape = [batch, *rows]
    return operands, axis, (*shape[:axis], rules.mapped_size(args, axes), *shape[axis:])


def _batch(args: Sequence[jax.Array], axes: Sequence[int | None], **params: Any) -> Any:
    (lhs, rhs), axis, shape = join_mapped_axis(params["tree"], args, axes)
    product = Product(lhs, rhs, params["tolerance"], params["dtype"])
    out, tally = multiply(product, params["implementation"])
    return [out.reshape(shape), tally], [axis, None]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    """The product is linear in each plain operand. Any other is a constant."""
    out, tally = scaled_dot_p.bind(*primals, **params)
    product = _product(primals, **params)
    tangent = rules.zero_tangent(out)
    for operand, index in zip(
        product.operands, (0, len(jax.tree.leaves(product.lhs))), strict=True
    ):
        if operand.is_plain and type(tangents[index]) is not ad.Zero:
            leaves = [*primals[:index], tangents[index], *primals[index + 1 :]]
            term, _ = scaled_dot_p.bind(*leaves, **params)
            tangent = term if type(tangent) is ad.Zero else tangent + term
    return [out, tally], [tangent, rules.zero_tangent(tally)]


def _transpose(cotangents: Sequence[Any], *leaves: Any, **params: Any) -> list[Any]:
    results: list[Any] = [None] * len(leaves)
    if type(cotangents[0]) is ad.Zero:
        return results
    lhs, rhs = params["tree"].unflatten(leaves)
    if ad.is_undefined_primal(lhs.data):
        index, cotangent, constant = 0, cotangents[0], rhs
    else:
        index, cotangent, constant = len(jax.tree.leaves(lhs)), cotangents[0].mT, lhs
    tolerance, implementation = params["tolerance"], unpinned(params["implementation"])
    operands = Operand(cotangent), turned(constant, tolerance, implementation)
    product = Product(*operands, tolerance, leaves[index].aval.dtype)
    results[index], _ = multiply(product, implementation)
    return results


scaled_dot_p = rules.define("jaxmma_scaled_dot", _lower)
scaled_dot_p.def_abstract_eval(_types)
batching.primitive_batchers[scaled_dot_p] = _batch
ad.primitive_jvps[scaled_dot_p] = _jvp
ad.primitive_transposes[scaled_dot_p] = _transpose
