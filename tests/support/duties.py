"""What each kernel must serve, stated apart from the kernels' own tests of a product.

Most tests run on whichever kernels accept their product. Without this table, a kernel that
started to refuse would pass them all.
"""

from typing import NamedTuple

import jaxmma
import oracle


class Formats:
    """The oracle's formats that have these traits, so that a new one finds its own kernels."""

    def __init__(self, **traits):
        self.traits = traits

    def __contains__(self, kind):
        spec = oracle.FORMATS.get(kind)
        return bool(spec) and all(getattr(spec, name) in own for name, own in self.traits.items())


FAMILIES = [Formats(scale=[scale]) for scale in oracle.SCALE_DTYPES]  # The contract's.
MX = Formats(scale=["e8m0"], length=[32])
MX_ROWS = Formats(**MX.traits, rows=[1])
MXFP4 = Formats(**MX.traits, element=[oracle.E2M1])
NVFP4 = Formats(scale=["e4m3"], length=[16])
FP8 = Formats(scale=["float32"], length=[128, None], element=[oracle.E4M3, oracle.E5M2])
E4M3_FP8 = Formats(**FP8.traits | {"element": [oracle.E4M3]})
ROW_SCALED = Formats(length=[None])
EXACT_IN_BFLOAT16 = ({"bfloat16"}, Formats(scale=["e8m0", "e4m3"]), ROW_SCALED)


def _among(kind, *families):
    return any(kind in family for family in families)


class Request(NamedTuple):
    """Each operand is a format's name, a plain dtype's name, or None for anything else."""

    lhs: str | None
    rhs: str | None
    highest: bool
    grouped: bool
    shape: tuple[int, int, int, int]  # Batch, M, N and K.

    def both(self, *families):
        return _among(self.lhs, *families) and _among(self.rhs, *families)

    def on_tensor_cores(self, *families):
        """Two operands of one family, at a precision that allows their own instruction."""
        return not self.highest and any(map(self.both, families))

    def may_round(self, kind):
        """Whether the contract lets an operand pass through bfloat16."""
        loose = not self.highest and not any(map(self.both, FAMILIES))
        return loose or _among(kind, *EXACT_IN_BFLOAT16)

    @property
    def weights(self):
        """The format of the experts, of the one quantized operand, or of the larger; or None."""
        _, m, n, _ = self.shape
        sides = [self.rhs] if self.grouped else [self.rhs, self.lhs][:: -1 if m > n else 1]
        return next((kind for kind in sides if kind in oracle.FORMATS), None)


def _decodes_weights(r):
    return _among(r.weights, MX_ROWS, NVFP4, E4M3_FP8) and r.shape[3] <= 2**20


def _streams(r):
    return _decodes_weights(r) and not r.highest and (_in_bfloat16(r) or r.both(E4M3_FP8))


def _folds(r):
    w4a8 = r.lhs in FP8 and r.rhs in MXFP4 and r.rhs in MX_ROWS
    return not r.highest and (w4a8 or r.both(MX_ROWS))


def _in_bfloat16(r):
    return r.may_round(r.lhs) and r.may_round(r.rhs)


def _dense(duty):
    return lambda r: not r.grouped and duty(r)


_FOR_ANY_OPERANDS = {
    "xla": lambda r: True,
    "sm80_dequant_gemm": lambda r: True,
    "sm90_dequant_gemm": lambda r: True,
    "cpu_dequant_gemm": _dense(lambda r: True),
}
DUTIES = _FOR_ANY_OPERANDS | {
    "sm80_weight_only": _decodes_weights,
    "sm90_stream": _streams,
    "sm80_dequant_dot": _dense(lambda r: not r.highest and r.shape[3] <= 2**19),
    "sm80_bf16": lambda r: all(r.may_round(kind) or kind in FP8 for kind in (r.lhs, r.rhs)),
    "sm90_fp8": lambda r: r.on_tensor_cores(FP8),
    "sm90_mxfp8": lambda r: r.on_tensor_cores({"mxfp8"}),
    "sm90_mx_fold": _folds,
    "sm90_bf16": _in_bfloat16,
    "sm100_block_scaled": lambda r: (
        not r.highest and (r.both(NVFP4) or r.both(MX, ROW_SCALED)) and r.shape[0] <= 65535
    ),
    "sm100_fp8": lambda r: r.on_tensor_cores(FP8) and r.shape[0] <= 65535,
    "sm100_bf16": lambda r: not r.highest and _in_bfloat16(r) and r.shape[0] <= 65535,
    "sm120_fp4": lambda r: r.on_tensor_cores(NVFP4, MXFP4),
    "sm120_mx": lambda r: r.on_tensor_cores(MX),
    "sm120_fp8": lambda r: r.on_tensor_cores(FP8),
    "sm89_fp8": lambda r: r.on_tensor_cores(FP8),
    "cpu_weight_only": _dense(lambda r: r.weights),
}


def kind(side, contracted_axis):
    """What a `Request` calls an operand that is contracted along one axis, counted from the end."""
    if isinstance(side.value, jaxmma.QuantizedArray):
        return side.value.format.name if side.value.axis == contracted_axis else None
    return side.value.dtype.name if side.scale is None else None


def must_serve(kernel, request):
    usual = None not in (request.lhs, request.rhs)
    return bool(DUTIES[kernel](request)) and (usual or kernel in _FOR_ANY_OPERANDS)
