"""Abstract operands, and a large product of them, to plan and lower without a GPU."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import pytest

import jaxmma
from machine import lower_for_cuda
from problems import PLAIN

M, N, K = 6144, 3072, 8192


def abstract(shape, kind=None, axis=0):
    """A plain array, bfloat16 by default, or one in a format with its blocks along `axis`."""
    x = jax.ShapeDtypeStruct(shape, jnp.dtype(kind if kind in PLAIN else "bfloat16"))
    if kind is None or kind in PLAIN:
        return x
    return jax.eval_shape(functools.partial(jaxmma.quantize, format=kind, axis=axis), x)


def bfloat16(*shape):
    return abstract(shape)


def operands(kinds):
    """Abstract [M, K] and [K, N] operands, blocked along K."""
    lhs, rhs = kinds
    return [abstract((M, K), lhs, 1), abstract((K, N), rhs, 0)]


def lowered(kinds, **options):
    return lower_for_cuda(functools.partial(jaxmma.scaled_dot, **options), *operands(kinds))


def warns_if_slow(gpu, kernel):
    """These operands reach a slow GEMM only at the highest precision."""
    if kernel != "sm80_dequant_gemm" and (gpu, kernel) != ("B200", "sm80_bf16"):
        return contextlib.nullcontext()
    return pytest.warns(jaxmma.SlowPathWarning, match="use the default precision")
