"""MXFP8 training on Hopper: the quantizers that share scales, and the GEMM that reads them."""

import dataclasses
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import families
import groups
import jaxmma
import layers
import machine
import oracle
from ffi_calls import Call, check_corruptions
from jaxmma._src.backends import planner
from jaxmma._src.backends.debug import Pin
from jaxmma._src.core.epilogue import Epilogue
from jaxmma._src.core.groups import Groups
from jaxmma._src.core.operand import Operand, Sharing
from jaxmma._src.core.product import Product, QuantizeSpec, Tolerance
from jaxmma._src.primitives.both_axes import quantize_both_axes
from jaxmma._src.primitives.dot import bind_dots
from problems import TIGHT, assert_none, case_id, violation

KERNEL = "sm90_mxfp8"
MXFP8 = jaxmma.Format.named("mxfp8")


def only_this_kernel():
    """A pin would not reach the gradients, and the streaming kernel takes small products."""
    return mock.patch.object(planner, "KERNELS", {KERNEL: planner.KERNELS[KERNEL]})


def with_shared_scales(x, sharing):
    """Quantizes [batch, rows, K] by the rule in docs/accuracy.md."""
    batch, rows, k = x.shape
    padded = np.pad(np.float64(x), [(0, 0), (0, -rows % 128), (0, -k % 128)])
    blocks = padded.reshape(batch, -1, 128, padded.shape[2] // 128, 4, 32)
    own = np.abs(blocks).max(5, keepdims=True)
    run, tile = own.max(4, keepdims=True), own.max((2, 4), keepdims=True)
    norm = np.sqrt(np.square(blocks).sum((4, 5), keepdims=True))

    def shared(amax, fits, axes, otherwise):
        fits = np.isfinite(amax) & ((own == 0) | (fits & (own * 2**8 >= amax)))
        return np.where(fits.all(axes, keepdims=True), amax, otherwise)

    amax = shared(run, True, 4, own)
    if sharing is Sharing.TILES:
        amax = shared(tile, norm * 2**5 >= tile, (2, 4), amax)
    # A block that holds nothing but an amax gets that amax's scale.
    amax = np.broadcast_to(amax, blocks.shape).reshape(padded.shape)[:, :rows, :k]
    scales = oracle.quantize(amax, "mxfp8").scales
    exponents = oracle.spread(np.int32(scales), oracle.SPECS["mxfp8"], x.shape)
    scaled = np.where(exponents == 255, 0, np.ldexp(np.float32(x), 127 - exponents))
    return oracle.Encoded("mxfp8", oracle.E4M3.encode(scaled), scales)


@pytest.mark.gpu
@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("shape", [(2, 400, 520), (1, 391, 421)], ids=case_id)
def test_the_quantizer_shares_what_is_within_reach(shape, dtype):
    machine.require_kernel(KERNEL)
    x = families.gaussian(shape) * np.exp2(families.gaussian((*shape[:2], 1), 1) / 2)
    x[:, 3, :128] *= 2.0**-10  # A run that is out of its tile's reach.
    x[:, 140:160, 20] *= 2.0**11  # Blocks that are out of their runs' reach.
    x[:, :32, 128:160], x[:, 256:384, :128] = 0, 0
    x[:, 130, 130], x[:, 260, 140] = np.nan, -np.inf
    x[:, :128, 256:384] *= 2.0**100
    x[:, 128:256, 256:384] *= 2.0**-100
    x = x.astype(jnp.dtype(dtype))
    runs, tiles = Sharing.RUNS, Sharing.TILES
    for wanted in ({-1: runs, -2: tiles}, {-1: tiles, -2: runs}, {-2: tiles}):
        specs = [QuantizeSpec(MXFP8, axis, sharing=own) for axis, own in wanted.items()]
        run = jax.jit(
            functools.partial(quantize_both_axes, specs=specs, seeds=None, implementation=None)
        )
        assert machine.handlers(run.lower(x)) == ["quantize_both_axes"]
        for axis, got in jax.device_get(run(x)).items():
            expected = with_shared_scales(oracle.swap(x, axis), wanted[axis])
            np.testing.assert_array_equal(got.scales, expected.scales)
            np.testing.assert_array_equal(got.data[..., : x.shape[axis]], expected.codes)


def drawn(shape, seed, sharing, mixed):
    """An operand with shared scales, but for some `mixed` rows or blocks. Also its values."""
    rng, (batch, rows, k) = np.random.default_rng(seed), shape
    height = 128 if sharing is Sharing.TILES else 1
    scales = rng.integers(117, 121, (batch, -(-rows // height), -(-k // 128)), np.uint8)
    scales = scales.repeat(height, 1).repeat(4, 2)[:, :rows, : -(-k // 32)].copy()
    steps = np.arange(scales.shape[2]) // 4
    for matrix in scales:
        # Stretches of several lengths, at the start, at the end, and after the first 128 steps.
        for step in {0, 3, 4, 5, *range(20, 60), 130, steps[-1]} & {*steps} if mixed else ():
            row, blocks = rng.integers(rows), np.flatnonzero(steps == step)
            matrix[row, blocks if mixed == "rows" else rng.choice(blocks)] += 5
    encoded = oracle.Encoded(
        "mxfp8", oracle.E4M3.encode(families.gaussian(shape, seed) * 99), scales
    )
    operand = Operand.stored(encoded.array()).canonical([0], [1], [2])
    return dataclasses.replace(operand, sharing=sharing), encoded.values(np.float64)


MIXINGS = [(None, None), ("blocks", None), (None, "rows"), (None, "blocks"), ("blocks", "rows")]


def check_mixings(build, handler):
    """`build(lhs mixing, rhs mixing)` gives a product and its results."""
    machine.require_kernel(KERNEL)
    cases, kernel = {mixing: build(*mixing) for mixing in MIXINGS}, planner.KERNELS[KERNEL]
    first = cases[MIXINGS[0]][0]
    variants = (kernel if first.is_simple else kernel.fusion).variants(first)
    lowered = jax.jit(lambda p: [bind_dots(p, Pin(KERNEL, v)) for v in variants]).lower(first)
    assert machine.handlers(lowered) == [handler] * len(variants)
    run = lowered.compile()
    assert_none(
        {
            f"{mixing} {variant} result {i}": violation(out, wanted, TIGHT)
            for mixing, (product, expected) in cases.items()
            for variant, results in zip(variants, run(product), strict=True)
            for i, (out, wanted) in enumerate(zip(results, expected, strict=True))
        }
    )


def product_of(lhs, rhs, dtype="bfloat16", **rest):
    return Product(lhs, rhs, Tolerance.TIGHT, jnp.dtype(dtype), **rest)


@pytest.mark.gpu
@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("shape", "dtype", "swapped"),
    [
        ((2, 333, 391, 1184), "float32", False),
        ((1, 70, 136, 17000), "float32", False),
        ((2, 328, 300, 1024), "bfloat16", True),
    ],
    ids=case_id,
)
def test_mixed_steps_are_exact(shape, dtype, swapped):
    batch, m, n, k = shape

    def build(lhs_mixing, rhs_mixing):
        lhs, x = drawn((batch, m, k), 1, Sharing.RUNS, lhs_mixing)
        rhs, w = drawn((batch, n, k), 2, Sharing.TILES, rhs_mixing)
        if swapped:
            return product_of(rhs, lhs, dtype), [w @ x.mT]
        return product_of(lhs, rhs, dtype), [x @ w.mT]

    check_mixings(build, KERNEL)


def layer_of(joint, lhs_mixing=None, rhs_mixing=None):
    columns = (392, 72, 256) if joint == "siblings" else (328, 328)
    lengths = (1184, 700) if joint == "terms" else (1184,) * len(columns)
    seeds = (0, 1) if joint == "terms" else (0,) * len(columns)
    lhs = [
        drawn((2, 300, k), s, Sharing.RUNS, lhs_mixing) for k, s in zip(lengths, seeds, strict=True)
    ]
    rhs = [
        drawn((2, n, lengths[i]), 2 + i, Sharing.TILES, rhs_mixing) for i, n in enumerate(columns)
    ]
    sums = [x @ w.mT for (_, x), (_, w) in zip(lhs, rhs, strict=True)]
    first, *rest = ((a, b) for (a, _), (b, _) in zip(lhs, rhs, strict=True))
    if joint == "terms":
        return product_of(*first, terms=tuple(rest)), [sum(sums)]
    siblings = tuple(weight for _, weight in rest)
    if joint == "siblings":
        return product_of(*first, siblings=siblings), sums
    gate = Epilogue(activation="relu", gated=True)
    return product_of(*first, siblings=siblings, epilogue=gate), [sums[0].clip(0) * sums[1]]


@pytest.mark.gpu
@pytest.mark.memcheck
@pytest.mark.parametrize("joint", ["siblings", "gate", "terms"])
def test_mixed_steps_in_a_layer(joint):
    check_mixings(functools.partial(layer_of, joint), f"{KERNEL}_layer")


SIZES = np.int32([9, 0, 130, 300, 100])


@pytest.mark.gpu
@pytest.mark.memcheck
@pytest.mark.parametrize("terms", [1, 2])
def test_mixed_steps_of_experts(terms):
    def build(lhs_mixing, rhs_mixing):
        lhs, x = drawn((1, 600, 1184), 1, Sharing.RUNS, lhs_mixing)
        rhs, w = drawn((len(SIZES), 328, 1184), 2, Sharing.TILES, rhs_mixing)
        expected = np.zeros((1, 600, 328))
        for group, rows in enumerate(groups.spans(SIZES, 600)):
            expected[0, rows] = terms * x[0, rows] @ w[group].T
        rest = ((lhs, rhs),) * (terms - 1)
        return product_of(lhs, rhs, groups=Groups(SIZES, 600), terms=rest), [expected]

    check_mixings(build, f"{KERNEL}_grouped" if terms == 1 else f"{KERNEL}_layer")


@pytest.mark.gpu
@pytest.mark.memcheck
def test_experts_train_through_mixed_steps():
    """The weight gradient's steps start at each group's own."""
    machine.require_kernel(KERNEL)
    x, w, dy = groups.operands(len(SIZES), 600, 136, 256)
    x[150:182] *= 2.0**12
    dy[150:182] *= 2.0**-12
    x[300:, 5] *= 2.0**10
    x, w, dy = (each.astype(jnp.bfloat16) for each in (x, w, dy))
    layer = functools.partial(jaxmma.ragged_scaled_dot, group_sizes=SIZES, recipe="mxfp8")
    with only_this_kernel():
        lowered = jax.jit(functools.partial(layers.pulled_back, layer)).lower(x, w, dy)
    assert machine.handlers(lowered).count(f"{KERNEL}_grouped") == 3
    expected = groups.layer(*map(np.float32, (x, w, dy)), SIZES, jaxmma.Recipe.named("mxfp8"))
    layers.check(lowered.compile()(x, w, dy), expected)


@pytest.mark.gpu
def test_a_token_with_mixed_blocks_changes_no_other():
    machine.require_kernel(KERNEL)
    x, w = families.operands("gaussian", (200, 256, 1024))
    w[:100, 300] *= 2.0**10
    layer = functools.partial(jaxmma.scaled_dot, rhs=w.T, recipe="mxfp8")
    with only_this_kernel():
        lowered = jax.jit(layer).lower(x)
    assert machine.handlers(lowered)[-1:] == [KERNEL]
    run, changed = lowered.compile(), x.copy()
    changed[100:, ::128] *= 2.0**12
    np.testing.assert_array_equal(run(changed)[:100], run(x)[:100])


@pytest.mark.gpu
def test_the_layers_handler_refuses_inconsistent_buffers():
    machine.require_kernel(KERNEL)
    call = Call.recorded(lambda p: bind_dots(p, Pin(KERNEL, (256, 2))), layer_of("gate")[0])
    assert call.name == f"jaxmma_{KERNEL}_layer"
    check_corruptions(call, unused=("groups",))


def violations_in_training(lhs, rhs):
    """Makes [M, K] x [N, K] each of a recipe's three products, against plain MXFP8."""
    lhs, rhs = lhs.astype(jnp.bfloat16), rhs.astype(jnp.bfloat16)
    a, b = (oracle.quantize(x, "mxfp8").values(np.float64) for x in (lhs, rhs))
    results = three_products(lhs.shape, rhs.shape)(lhs, rhs)
    return {name: violation(out, a @ b.T, TIGHT) for name, out in results.items()}


@functools.cache
def three_products(lhs_shape, rhs_shape):
    def run(lhs, rhs):
        def dot(x, w, dtype):
            return jaxmma.scaled_dot(x, w, preferred_element_type=dtype, recipe="mxfp8")

        x = jnp.zeros((len(lhs), len(rhs)), jnp.float32)
        return {
            "forward": dot(lhs, rhs.T, jnp.float32),
            "dgrad": jax.vjp(lambda x: dot(x, rhs, lhs.dtype), x)[1](lhs)[0],
            "wgrad": jax.vjp(lambda w: dot(lhs.T, w, rhs.dtype), x)[1](rhs.T)[0],
        }

    shapes = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in (lhs_shape, rhs_shape))
    with only_this_kernel():
        lowered = jax.jit(run).lower(*shapes)
    assert sorted(machine.handlers(lowered)) == ["quantize_both_axes"] * 6 + [KERNEL] * 3
    return lowered.compile()


@pytest.mark.gpu
@pytest.mark.parametrize("family", families.FAMILIES)
def test_shared_scales_keep_the_contract(family):
    machine.require_kernel(KERNEL)
    lhs, rhs = families.operands(family, (200, 200, 1152))
    assert_none(violations_in_training(lhs, rhs))
    assert_none(violations_in_training(rhs, lhs))


@pytest.mark.gpu
@pytest.mark.parametrize("depth", [4, 5, 6, 8, 12])
def test_a_spike_in_each_run_of_rows_far_below_their_tile(depth):
    """The worst case: all but the spikes become subnormal under the tile's scale."""
    machine.require_kernel(KERNEL)
    lhs, rhs = families.operands("gaussian", (200, 200, 1152))
    rhs *= 2.0**-14
    rhs[:, ::32] = 2.0**-7.9
    rhs[:, ::128] = 2.0**-depth
    rhs[::4] = 0.9
    rhs *= np.sign(families.gaussian(rhs.shape))
    assert_none(violations_in_training(lhs, rhs))
    assert_none(violations_in_training(rhs, lhs))


@pytest.mark.gpu
def test_a_real_layer(layer_products):
    machine.require_kernel(KERNEL)
    for operands in layer_products.values():
        assert_none(violations_in_training(*operands))


def training_handlers(shape=(8192, 3584), hidden=5120, dtype=jnp.bfloat16, recipe="mxfp8"):
    def step(x, gate, up, down):
        layer = functools.partial(jaxmma.mlp, recipe=recipe)
        y, pull_back = jax.vjp(layer, x, gate, up, down)
        return y, pull_back(y)

    shapes = shape, *[(shape[1], hidden)] * 2, (hidden, shape[1])
    program = machine.lower_for_cuda(step, *(jax.ShapeDtypeStruct(s, dtype) for s in shapes))
    assert "stablehlo.transpose" not in program.as_text()
    return [name for name in machine.handlers(program) if not name.startswith("quantize")]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_hopper_trains_without_a_fold(pretend_gpu, dtype):
    pretend_gpu()
    handlers = training_handlers(dtype=jnp.dtype(dtype))
    if dtype == "bfloat16":
        assert sorted(handlers) == [KERNEL] * 5 + [f"{KERNEL}_layer"] * 2
    else:
        assert handlers == [KERNEL] * 9


@pytest.mark.parametrize(
    "change",
    [{"scale_rounding": "floor"}, {"hadamard": True}, {"gradients": "mxfp8_e5m2"}],
    ids=str,
)
def test_other_mx_recipes_fold(pretend_gpu, change):
    pretend_gpu()
    recipe = dataclasses.replace(jaxmma.Recipe.named("mxfp8"), **change)
    assert training_handlers(recipe=recipe) == ["sm90_mx_fold"] * 9


@pytest.mark.parametrize(
    ("gpu", "precision", "shares"),
    [("H100", None, True), ("H100", "highest", False), ("B200", None, False)],
)
def test_only_hoppers_default_precision_shares_scales(pretend_gpu, gpu, precision, shares):
    pretend_gpu(gpu, ("90a", "100"))
    x = jax.ShapeDtypeStruct((4096, 4096), jnp.bfloat16)
    layer = functools.partial(jaxmma.scaled_dot, precision=precision, recipe="mxfp8")
    text = machine.lower_for_cuda(functools.partial(layers.pulled_back, layer), x, x, x).as_text()
    assert text.count("sharing = {columns = 0 : i32, rows = 0 : i32}") == (0 if shares else 3)
