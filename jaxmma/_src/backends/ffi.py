"""How operands cross the FFI. `ffi/common/buffers.h` reads and checks the other end."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmma._src.core.epilogue import ACTIVATIONS
from jaxmma._src.core.formats import Element, ScaleType
from jaxmma._src.core.hadamard import SIGNS, Hadamard
from jaxmma._src.core.operand import Operand
from jaxmma._src.core.product import Product, QuantizeSpec

WIDE_TYPES = tuple(map(np.dtype, (jnp.bfloat16, jnp.float16, jnp.float32)))

# Numbered as the enumerations in ffi/common/types.h.
_ELEMENT_IDS: dict[Any, int] = {kind: i for i, kind in enumerate((*Element, *WIDE_TYPES))}
_SCALE_IDS = {kind: i for i, kind in enumerate((None, *ScaleType))}


def or_empty(x: jax.Array | None) -> jax.Array:
    """An iota is one operation for XLA to read, where zeros are two."""
    return jax.lax.iota(jnp.float32, 0) if x is None else x


def encoding(element: Any, scale: ScaleType | None, block: Sequence[int | None]) -> dict[str, Any]:
    """The attribute that says how a buffer is encoded. A block extent of 0 is the whole axis."""
    return {
        "element": np.int32(_ELEMENT_IDS[element]),
        "scale": np.int32(_SCALE_IDS[scale]),
        "block_rows": np.int32(block[0] or 0),
        "block_length": np.int32(block[1] or 0),
    }


def axis_formats(specs: Sequence[QuantizeSpec]) -> dict[str, Any]:
    """The attributes of a quantizer for both axes. It may be asked for only one."""
    formats = dict.fromkeys((-1, -2), specs[0].format) | {spec.axis: spec.format for spec in specs}
    row, column = (encoding(each.element, each.scale, each.block) for each in formats.values())
    floor_scales = any(spec.floor_scales for spec in specs)
    sharing = {spec.axis: spec.sharing for spec in specs}
    return {
        "row_format": row,
        "column_format": column,
        "floor_scales": floor_scales,
        "sharing": {"rows": np.int32(sharing.get(-1, 0)), "columns": np.int32(sharing.get(-2, 0))},
    }


def activation(name: str | None) -> np.int32:
    return np.int32([None, *ACTIVATIONS].index(name))


def transform(hadamard: Hadamard) -> dict[str, Any]:
    size, divisor = map(np.int32, hadamard)
    return {"size": size, "divisor": divisor, "signs": np.uint32(SIGNS)}


def buffers(operand: Operand) -> list[jax.Array]:
    return [operand.data, or_empty(operand.scales), or_empty(operand.post_scale)]


def operand_encoding(operand: Operand) -> dict[str, Any]:
    element = operand.element or operand.data.dtype
    return encoding(element, operand.scale_type, operand.block[1:] or (1, 1))


def call_product(
    handler: str,
    product: Product,
    workspace: Sequence[jax.ShapeDtypeStruct] = (),
    copies: int = 1,
    stored: Sequence[Operand] = (),
    **attributes: Any,
) -> Sequence[jax.Array]:
    """Calls a product handler, and returns the output followed by the workspace.

    The output holds the batch `copies` times, for a kernel that splits K. The handler gets `stored`
    in place of the operands, if it reads them in another order.
    """
    batch, m, n = product.shape
    results = [jax.ShapeDtypeStruct((copies * batch, m, n), product.dtype), *workspace]
    lhs, rhs = stored or product.operands
    return jax.ffi.ffi_call(f"jaxmma_{handler}", results)(
        *buffers(lhs),
        *buffers(rhs),
        *jax.tree.leaves(product.groups),
        lhs=operand_encoding(lhs),
        rhs=operand_encoding(rhs),
        k=np.int64(product.k),
        **attributes,
    )
