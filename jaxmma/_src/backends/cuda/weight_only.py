"""The portable kernel for a few tokens, which decodes weights in registers, and its cost model."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmma._src.backends.cuda import (
    availability,
    dequant_dot,
    layers,
    products,
    sm100,
    sm120,
    stream_tiles,
)
from jaxmma._src.backends.cuda.roles import BLOCK_K, Roles, roles_refusal, shares_activations
from jaxmma._src.backends.cuda.stream import SM90_STREAM
from jaxmma._src.backends.kernel import Fusion, Kernel, Variant
from jaxmma._src.backends.native_quantize import decode
from jaxmma._src.backends.target import Target
from jaxmma._src.core import codecs
from jaxmma._src.core.checks import MAX_DIMENSION
from jaxmma._src.core.formats import ScaleType, ceil_div
from jaxmma._src.core.groups import Groups
from jaxmma._src.core.operand import Operand
from jaxmma._src.core.product import Product, Side

_FEW_TOKENS_TILE = 16
_TEAM_WARPS = (1, 2, 4, 8)

# The most tokens for which each kernel is the fastest.
_FEW_TOKENS_ON_HOPPER = 16
_FEW_TOKENS = 64


def _refusal(product: Product) -> str | None:
    if product.groups is not None and _term_count(product) * product.shape[1] > MAX_DIMENSION:
        return "needs fewer than 2^31 rows, and each of these tokens takes two"
    return roles_refusal(product)


def _aligned(weights: Operand, k: int) -> tuple[Operand, int]:
    """Pads rows to 16 bytes, and NVFP4's scales to 4. Returns the K that the scales then cover."""
    assert weights.element is not None
    multiple = (
        64 if weights.scale_type is ScaleType.E4M3 else 128 // math.gcd(weights.element.bits, 8)
    )
    weights = weights.padded(multiple)
    if weights.scale_type is ScaleType.E4M3 and weights.scales is not None:
        k += -k % multiple
        scales = codecs.pad_last(weights.scales, k // 16 - weights.scales.shape[2])
        return dataclasses.replace(weights, scales=scales, padding=0), k
    return weights, k


def _terms(product: Product, activations: Operand) -> list[jax.Array]:
    """Floats that add up to the activations' `data * scales`, once each is rounded to bfloat16."""
    fits = product.fits_bfloat16(activations)
    if activations.has_known_blocks:
        dtype = np.dtype(jnp.bfloat16 if fits else jnp.float32)
        values = decode(dataclasses.replace(activations, post_scale=None), dtype)
    else:
        values = activations.data if activations.is_plain else activations.block_values()
    if fits:
        return [values]
    values = values.astype(jnp.float32)
    high = lax.reduce_precision(values, exponent_bits=8, mantissa_bits=7)
    return [high, jnp.where(jnp.isfinite(high), values - high, 0)]


def _tokens(product: Product, k: int) -> Operand:
    """The activations in 16 bits, padded to this K. A token's terms become adjacent tokens."""
    roles = Roles.of(product)
    terms = _terms(product, roles.activations)
    values = terms[0] if len(terms) == 1 else lax.collapse(jnp.stack(terms, 2), 1, 3)
    if values.dtype == jnp.float32:
        values = values.astype(jnp.bfloat16)
    post_scale = roles.activations.post_scale
    if post_scale is not None and post_scale.shape[1] != 1:
        post_scale = jnp.repeat(post_scale, len(terms), axis=1)
    padding = -k % 8
    return Operand(
        codecs.pad_last(values, k - product.k + padding), post_scale=post_scale, padding=padding
    )


def _multiply(product: Product, splits: int, call: Callable[..., Sequence[jax.Array]]) -> jax.Array:
    """The sums of the activations' terms, and those of the splits, are added here."""
    roles, terms = Roles.of(product), _term_count(product)
    weights, k = _aligned(roles.weights, product.k)
    activations = _tokens(product, k)
    dtype = product.dtype if splits == terms == 1 else np.dtype(np.float32)
    lhs, rhs = (weights, activations) if roles.weights_first else (activations, weights)
    groups = product.groups
    if groups is not None and terms > 1:
        groups = Groups(terms * groups.bounds()[1], terms * groups.rows)
    out = call(
        Product(lhs, rhs, product.tolerance, dtype, groups),
        splits=np.int32(splits),
        weights_first=roles.weights_first,
    )[0]
    axis = 2 if roles.weights_first else 1
    parts = [lax.slice_in_dim(out, term, None, terms, axis) for term in range(terms)]
    total = sum(parts[1:], start=parts[0]).reshape(splits, *product.shape)
    return (total.sum(0) if splits > 1 else total[0]).astype(product.dtype)


def _term_count(product: Product) -> int:
    return 1 if product.fits_bfloat16(Roles.of(product).activations) else 2


def _split_counts(product: Product) -> list[int]:
    k_blocks = ceil_div(product.k, BLOCK_K) if product.groups is None else 1
    return [n for n in (1, 2, 3, 4, 6, 8, 16, 32, 64) if n <= max(k_blocks, 1)]


def _too_many(product: Product, limit: int) -> str | None:
    tokens = Roles.of(product).tokens
    if product.groups is not None:
        tokens, limit = ceil_div(tokens, product.groups.count), limit // _term_count(product)
    return f"is for up to {limit} tokens, not {tokens}" if tokens > limit else None


# Times below are in microseconds on Hopper. Only their ratios matter elsewhere.
_ADDING_SPLITS = 2.5
_BYTES_PER_MICROSECOND = 3e6


def _split_cost(product: Product, splits: int) -> float:
    batch, m, n = product.shape
    return (
        0 if splits == 1 else _ADDING_SPLITS + 8 * splits * batch * m * n / _BYTES_PER_MICROSECOND
    )


def _few_tokens_cost(product: Product, splits: int, sms: int) -> float:
    """Each of a CTA's 8 warps waits about one memory latency for each of its K blocks."""
    roles = Roles.of(product)
    tiles = product.shape[0] * ceil_div(roles.tokens, 16) * ceil_div(roles.rows, 16) * splits
    waves = ceil_div(tiles, 4 * 2 * sms)
    waiting = waves * ceil_div(product.k, BLOCK_K * 8 * splits) * 0.6
    return max(waiting, roles.weights.data.size / _BYTES_PER_MICROSECOND) + _split_cost(
        product, splits
    )


_WEIGHTS_PER_MICROSECOND = 4e6  # Decoded and multiplied by one tile of tokens.


def _few_tokens_slower(product: Product, target: Target) -> str | None:
    """Each tile of tokens decodes the weights again, so soon it pays to dequantize them once."""
    if target.capability == 90:
        streams = not (SM90_STREAM.unavailable(target) or SM90_STREAM.refusal(product))
        if streams and product.groups is None and not Roles.of(product).activations.is_plain:
            return "would decode the quantized activations in a pass of its own"
        if streams and _term_count(product) > 1:
            return "would multiply two terms for each token"
        # It rotates one group of eight tokens at a time.
        return _too_many(product, _FEW_TOKENS_ON_HOPPER // (2 if _rotation(product) else 1))
    own_gemm = any(
        not (kernel.unavailable(target) or kernel.refusal(product))
        for kernel in (*sm100.KERNELS, *sm120.KERNELS)
    )
    if own_gemm or product.groups is not None or dequant_dot.SM80_DEQUANT_DOT.refusal(product):
        return _too_many(product, _FEW_TOKENS)
    roles = Roles.of(product)
    weights = product.shape[0] * max(roles.rows, 64) * product.k  # A team takes 64 rows.
    tile = max(weights / _WEIGHTS_PER_MICROSECOND, roles.weights.data.size / _BYTES_PER_MICROSECOND)
    tiles = ceil_div(roles.tokens * _term_count(product), _FEW_TOKENS_TILE)
    if tiles * tile <= dequant_dot.microseconds(product):
        return None
    return f"is slower for {roles.tokens} tokens than dequantizing the weights once"


def _team_cost(product: Product, warps: int, sms: int) -> float:
    """In turns of one K block. An SM holds 16 warps, and a CTA costs a turn to start."""
    rows = Roles.of(product.as_one()).rows
    ctas = products.likely_m_tiles(product, _FEW_TOKENS_TILE) * ceil_div(rows, 64)
    waves = ctas * warps / (16 * sms)
    # The first waves run in step, and later ones drift apart.
    waves = math.ceil(waves) if waves <= 2 else waves + 0.5
    return waves * (ceil_div(product.k, BLOCK_K * warps) + 1)


def _few_tokens_variants(product: Product) -> list[Variant]:
    """The number of splits of K or, with groups, of the warps that split it within a CTA."""
    return [(n,) for n in (_split_counts(product)[:3] if product.groups is None else _TEAM_WARPS)]


def _choose_few_tokens(product: Product, target: Target) -> Variant:
    if product.groups is not None:
        return (min(_TEAM_WARPS, key=lambda n: _team_cost(product, n, target.sms)),)
    return (min(_split_counts(product), key=lambda n: _few_tokens_cost(product, n, target.sms)),)


def _rotation(product: Product) -> int:
    """The length of the groups that the kernel rotates, or 0. It quantizes nothing."""
    return 0 if product.pending is None or product.pending.spec else stream_tiles.rotation(product)


def _run_few_tokens(product: Product, variant: Variant) -> jax.Array:
    if _rotation(product) and _FUSION.accepts(product) and _FUSION.has_variant(product, variant):
        return _run_layer(product, variant)[0]
    splits, team = (
        (variant[0], {}) if product.groups is None else (1, {"warps": np.int32(*variant)})
    )

    def call(product: Product, **attributes: Any) -> Sequence[jax.Array]:
        return products.call(
            "sm80_weight_only", product, _FEW_TOKENS_TILE, (), splits, **team, **attributes
        )

    return _multiply(product, splits, call)


def _run_layer(product: Product, variant: Variant) -> Sequence[jax.Array]:
    whole = product.as_one()
    if (rotation := _rotation(whole)) and whole.pending is not None:
        whole = whole.with_operand(Side.LHS, Operand(whole.pending.values))
    tokens = _tokens(whole, _aligned(product.rhs, product.k)[1])
    aligned = product.map_side(Side.RHS, lambda weights: _aligned(weights, product.k)[0])
    return layers.call(
        "sm80_weight_only",
        aligned.with_operand(Side.LHS, tokens),
        _FEW_TOKENS_TILE,
        layers.NO_BUFFER,
        warps=np.int32(0 if product.groups is None else variant[0]),
        rotation=np.int32(rotation),
    )


# Sums that XLA is to add cannot be finished here.
_FUSION = Fusion(
    accepts=lambda product: shares_activations(product) and _term_count(product.as_one()) == 1,
    run=_run_layer,
    variants=lambda product: [(1,)] if product.groups is None else _few_tokens_variants(product),
)

SM80_WEIGHT_ONLY = Kernel(
    "sm80_weight_only",
    "decodes the weights in registers, and multiplies them by a few tokens with mma.sync",
    unavailable=availability.portable,
    run=_run_few_tokens,
    refusal=_refusal,
    slower=_few_tokens_slower,
    variants=_few_tokens_variants,
    choose=_choose_few_tokens,
    grouped=True,
    fusion=_FUSION,
)
