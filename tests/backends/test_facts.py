"""Python and the compiled modules agree on the facts that both state. None of this needs a GPU."""

import jax
import pytest

import jaxmma
from jaxmma._src.backends import ffi, planner
from jaxmma._src.backends.cpu import products as cpu_products
from jaxmma._src.backends.cuda import (
    fold_layer,
    layers,
    mxfp8,
    operands,
    roles,
    routing,
    sm80,
    sm80_bf16,
    sm90,
    sm100,
    sm120,
    stream_tiles,
    tiles,
    weight_only,
)
from jaxmma._src.core import formats, groups
from jaxmma._src.core.epilogue import ACTIVATIONS
from jaxmma._src.core.formats import FORMATS, Element, ScaleType
from jaxmma._src.core.operand import Operand
from jaxmma._src.core.product import LONGEST_UNPROMOTED_K, Product, Tolerance


def exported(module):
    return pytest.importorskip(f"jaxmma.{module}", reason=f"{module} is not built").facts()


def format_facts():
    elements = {repr(e): e for e in Element} | {str(t): t for t in ffi.WIDE_TYPES}
    scales = {"none": None} | {repr(scale): scale for scale in ScaleType}
    return {
        "element_numbers": {
            name: ffi.encoding(element, None, (1, 1))["element"]
            for name, element in elements.items()
        },
        "scale_numbers": {
            name: ffi.encoding(Element.E4M3, scale, (1, 1))["scale"]
            for name, scale in scales.items()
        },
        "narrow_elements": {
            repr(e): (e.bits, e.mantissa_bits, e.bias, e.max_exponent, e.largest) for e in Element
        },
        "formats": {
            name: (
                repr(format.element),
                *(extent or 0 for extent in format.block),
                repr(format.scale),
                formats.scale_rule(format).name.lower(),
                formats.has_tensor_scale(format),
            )
            for name, format in FORMATS.items()
        },
    }


def product(format, sizes=None):
    """Abstract bfloat16 tokens times weights in a format."""

    def operand(x):
        return Operand.stored(jaxmma.quantize(x, format)).canonical([0], [1], [2])

    x = jax.ShapeDtypeStruct((1, 256, 256), "bfloat16")
    return Product(Operand(x), jax.eval_shape(operand, x), Tolerance.LOOSE, x.dtype, sizes)


def gemm_widths(sizes):
    """Without column scales, and with them."""
    available = (tiles.available(product("mxfp8", sizes), scaled) for scaled in (False, True))
    return tuple(tuple(sorted({tile.width for tile in each})) for each in available)


def test_the_cpu_module():
    assert exported("_cpu") == format_facts() | {"weight_only_block_k": cpu_products._BLOCK_K}


def test_the_cuda_module():
    refusal = planner.KERNELS["sm80_weight_only"].refusal
    facts = exported("_cuda")
    facts["weight_formats"] = set(facts["weight_formats"])
    assert facts == format_facts() | {
        "weight_formats": {name for name in FORMATS if refusal(product(name)) is None},
        "activation_numbers": {
            name or "none": ffi.activation(name) for name in (None, *ACTIVATIONS)
        },
        "joint_numbers": {name: number for number, name in enumerate(layers.JOINTS)},
        "most_parts": layers.MOST_PARTS,
        "chunk": operands.chunked(1),
        "dequant_tile": sm80.DEQUANT_TILE,
        "group_alignment": groups.ALIGNMENT,
        "sorting": (routing.MOST_EXPERTS, routing.MOST_CTAS),
        "longest_unpromoted_k": LONGEST_UNPROMOTED_K,
        "weight_only_block_k": roles.BLOCK_K,
        "weight_only_longest_k": roles.LONGEST_K,
        "sm80_bf16_tile_rows": sm80_bf16._HEIGHT,
        "sm80_few_tokens": weight_only._FEW_TOKENS_TILE,
        "sm90_tile_rows": tiles.Tile(width=128, cluster=1).height,
        "sm90_dense_widths": gemm_widths(None),
        "sm90_grouped_widths": gemm_widths(groups.Groups(jax.ShapeDtypeStruct((1,), "int32"), 256)),
        "sm90_layer_widths": tiles.LAYER_WIDTHS,
        "sm90_mxfp8_widths": mxfp8.WIDTHS,
        "sm90_folded_row_floats": sm90._FOLDED_ROW_FLOATS,
        "sm90_folding_tile": tiles.FOLDING,
        "sm90_tile_depth_bytes": fold_layer._DEPTH_BYTES,
        "sm90_stream_tile": (stream_tiles.ROWS, stream_tiles.MOST_CTAS),
        "sm90_stream_widths": (
            stream_tiles.BF16_WIDTHS,
            stream_tiles.BF16_WIDTHS_FOR_FP4,
            stream_tiles.FP8_WIDTHS,
        ),
        "sm100_scale_tile": (sm100._TILE_ROWS, sm100._TILE_COLUMNS),
        "sm100_group": sm100._GROUP,
        "sm100_block_fp8": (sm100._SQUARE_BLOCK, sm100._LONGEST_BLOCK_FP8),
        "sm100_list_bytes": (sm100._MAP_BYTES, sm100._LIST_BYTES_PER_GROUP),
        "sm120_tile": sm120._TILE,
        "sm120_step": sm120._STEP,
    }
