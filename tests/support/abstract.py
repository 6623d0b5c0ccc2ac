"""A large product of abstract operands, to plan and lower without a GPU."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import pytest

import jaxmma
from machine import lower_for_cuda
from problems import PLAIN

M, N, K = 6144, 3072, 8192


def operands(kinds):
    """Abstract [M, K] and [K, N] operands, blocked along K."""
    return [
        jax.ShapeDtypeStruct(shape, jnp.dtype(kind))
        if kind in PLAIN
        else jax.eval_shape(
            functools.partial(jaxmma.quantize, format=kind, axis=axis),
            jax.ShapeDtypeStruct(shape, jnp.bfloat16),
        )
        for kind, shape, axis in zip(kinds, ((M, K), (K, N)), (1, 0), strict=True)
    ]


def lowered(kinds, **options):
    return lower_for_cuda(functools.partial(jaxmma.scaled_dot, **options), *operands(kinds))


def warns_if_slow(gpu, kernel):
    """These operands reach a slow GEMM only at the highest precision."""
    if kernel != "sm80_dequant_gemm" and (gpu, kernel) != ("B200", "sm80_bf16"):
        return contextlib.nullcontext()
    return pytest.warns(jaxmma.SlowPathWarning, match="use the default precision")
