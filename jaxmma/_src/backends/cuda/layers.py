"""Calls a handler for a whole layer. `layer_call.h` reads the other end."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmma._src.backends import ffi
from jaxmma._src.backends.cuda import products
from jaxmma._src.core.formats import ceil_div
from jaxmma._src.core.product import Product

MOST_PARTS = 3
JOINTS = ("siblings", "gate", "terms")  # In the order of `Joint` in layer.h.

NO_BUFFER = jax.ShapeDtypeStruct((0,), jnp.uint8)


def fits(product: Product) -> bool:
    """Whether such a handler can take a product at all."""
    epilogue, first = product.epilogue, product.operands
    if product.groups is not None and (
        product.is_k_grouped
        or epilogue.residual is not None
        or (product.siblings and not epilogue.gated)
    ):
        return False
    return (
        len(product.pairs) <= MOST_PARTS
        and not (epilogue.residual is not None and product.siblings)
        and not (product.terms and not epilogue.is_empty)
        and all(x.dtype == product.dtype for x in jax.tree.leaves(epilogue))
        and all(
            own.describe() == other.describe()
            for pair in product.pairs
            for own, other in zip(pair, first, strict=True)
        )
    )


def call(
    handler: str,
    product: Product,
    height: int,
    workspace: jax.ShapeDtypeStruct = NO_BUFFER,
    quantizes: bool = False,
    **attributes: Any,
) -> Sequence[jax.Array]:
    """Returns the product's results. Groups are cut into M tiles of `height` rows.

    If a gate `quantizes`, they are the codes and the scales of its result in fp8_1x128.
    """
    epilogue, groups, (batch, m, _) = product.epilogue, product.groups, product.shape
    joint = "terms" if product.terms else "gate" if epilogue.gated else "siblings"
    weights = product.weights if joint == "siblings" else product.weights[:1]
    outputs = [jax.ShapeDtypeStruct((batch, m, w.shape[1]), product.dtype) for w in weights]
    table = NO_BUFFER
    if groups is not None:
        table = products.table_type(groups, products.most_m_tiles(product, height))

    buffers: list[jax.Array] = []
    for index, (lhs, rhs) in enumerate(product.pairs):
        bias = None if product.terms else epilogue.bias(index)
        buffers += *ffi.buffers(lhs), *ffi.buffers(rhs), ffi.or_empty(bias)
    name, others = f"jaxmma_{handler}_layer", [table, workspace]
    if quantizes:
        name, others, n = f"jaxmma_{handler}_hidden", outputs + others, product.shape[2]
        outputs = [
            jax.ShapeDtypeStruct((batch, m, n), jnp.uint8),
            jax.ShapeDtypeStruct((batch, m, ceil_div(n, 128)), jnp.float32),
        ]
    results = jax.ffi.ffi_call(name, outputs + others)(
        *buffers,
        ffi.or_empty(epilogue.residual),
        ffi.or_empty(None if groups is None else groups.sizes),
        lhs=ffi.operand_encoding(product.lhs),
        rhs=ffi.operand_encoding(product.rhs),
        k=np.array([lhs.shape[2] for lhs, _ in product.pairs], np.int64),
        layer={
            "joint": np.int32(JOINTS.index(joint)),
            "activation": ffi.activation(epilogue.activation),
        },
        groups={"rows": np.int32(m), "height": np.int32(height), "k_grouped": False},
        **attributes,
    )
    return results[: len(outputs)]
