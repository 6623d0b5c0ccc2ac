"""The kernels that serve a whole layer in one launch, against float64."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import epilogues
import families
import groups as ragged
import jaxmma
import machine
import oracle
from abstract import abstract
from ffi_calls import Call, check_corruptions
from jaxmma._src.backends import planner
from jaxmma._src.backends.debug import Pin, pin_kernel
from jaxmma._src.core.epilogue import ACTIVATIONS, Epilogue
from jaxmma._src.core.groups import Groups
from jaxmma._src.core.hadamard import rotate
from jaxmma._src.core.operand import Operand
from jaxmma._src.core.product import Product, Tolerance
from jaxmma._src.primitives.dot import bind_dots
from problems import LOOSE, Problem, assert_none, case_id, side, violation

FEW, STREAM, TILED, FOLD = "sm80_weight_only", "sm90_stream", "sm90_fp8", "sm90_mx_fold"
W8A8, W4A8 = ("fp8_1x128", "fp8_128x128"), ("fp8_1x128", "mxfp4")


def operand(rounded):
    value = rounded.value
    return (
        Operand(value)
        if rounded.scale_type is None
        else Operand.stored(value).canonical([0], [1], [2])
    )


@dataclasses.dataclass
class Layer:
    """A product and its results in float64. Each weight has a magnitude of its own."""

    kinds: tuple[str, str]
    m: int
    columns: tuple[int, ...]
    k: int
    activation: str | None = None
    gated: bool = False
    biased: tuple[bool, ...] = ()
    residual: bool = False
    dtype: str = "bfloat16"
    batch: int = 1
    sizes: np.ndarray | None = None

    def __post_init__(self):
        matrices = self.batch if self.sizes is None else len(self.sizes)
        x = side(self.kinds[0], families.gaussian((self.batch, self.m, self.k)))
        weights = [
            side(
                self.kinds[1],
                families.gaussian((matrices, n, self.k), i + 1) * 3.0**i / self.k**0.5,
            )
            for i, n in enumerate(self.columns)
        ]
        biases = tuple(
            self.draw((matrices, n), 5 + i) if wanted else None
            for i, (n, wanted) in enumerate(zip(self.columns, self.biased, strict=False))
        )
        residual = self.draw((self.batch, self.m, self.columns[0]), 9) if self.residual else None
        self.product = Product(
            operand(x),
            operand(weights[0]),
            Tolerance.LOOSE,
            jnp.dtype(self.dtype),
            None if self.sizes is None else Groups(self.sizes, self.m),
            epilogue=Epilogue(biases, self.activation, residual, self.gated),
            siblings=tuple(map(operand, weights[1:])),
        )
        sums = [
            x.exact @ w.exact.mT + (0 if bias is None else np.float64(bias)[:, None])
            for w, bias in itertools.zip_longest(weights, biases)
        ]
        results = list(map(epilogues.ACTIVATIONS[self.activation], sums))
        self.expected = [results[0] * sums[1]] if self.gated else results
        if residual is not None:
            self.expected[0] += np.float64(residual)
        if self.sizes is not None:
            each, self.expected = self.expected[0], [np.zeros((1, self.m, self.columns[0]))]
            for group, rows in enumerate(ragged.spans(self.sizes, self.m)):
                self.expected[0][0, rows] = each[group, rows]

    def draw(self, shape, seed):
        return families.gaussian(shape, seed).astype(self.dtype)


def violations(product, expected, kernel, variants):
    """Runs one program with a single fused call for each variant."""
    machine.require_kernel(kernel)
    run = jax.jit(lambda product: [bind_dots(product, Pin(kernel, v)) for v in variants])
    lowered = run.lower(product)
    called = [name for name in machine.handlers(lowered) if name != "dequantize"]
    assert called == [f"{kernel}_layer"] * len(variants)
    return {
        f"{variant} result {i}": violation(out, wanted, LOOSE)
        for variant, results in zip(variants, lowered.compile()(product), strict=True)
        for i, (out, wanted) in enumerate(zip(results, expected, strict=True))
    }


def check(layers, kernel, variants):
    assert_none(
        {
            f"{name} {case}": found
            for name, layer in layers.items()
            for case, found in violations(layer.product, layer.expected, kernel, variants).items()
        }
    )


def decoding_layers(kinds, m, k):
    """Sizes that end inside a tile, and odd ones, which have no aligned pairs."""
    layer = functools.partial(Layer, kinds, m, k=k)
    return {
        "siblings": layer(columns=(300, 77, 130), biased=(True, False, True)),
        "gate": layer(columns=(203, 203), activation="silu", gated=True, biased=(True, True)),
        "even gate": layer(columns=(74, 74), activation="silu", gated=True, dtype="float16"),
        "float32 gate": layer(
            columns=(96, 96), activation="gelu", gated=True, dtype="float32", batch=2
        ),
        "residual": layer(columns=(262,), activation="relu2", residual=True, dtype="float16"),
        "bare siblings": layer(columns=(300, 78, 130), batch=2),
        "bare gate": layer(columns=(74, 74), activation="gelu", gated=True),
        "bare residual": layer(columns=(262,), residual=True, batch=2),
        "odd residual": layer(columns=(131,), biased=(True,), residual=True, batch=2),
    }


WEIGHTS = ["mxfp4", "nvfp4", "nvfp4_16x16", "mxfp6_e2m3", "mxfp8", "fp8_128x128", "fp8_row"]


@pytest.mark.gpu
@pytest.mark.memcheck
@pytest.mark.parametrize("weights", WEIGHTS)
def test_a_few_tokens(weights):
    m, k = (5, 1184) if "mx" in weights else (13, 1300)
    check(decoding_layers(("bfloat16", weights), m, k), FEW, [(1,)])


@pytest.mark.gpu
@pytest.mark.parametrize("columns", [(4096, 1024, 1024), (9000, 9000), (20000, 16, 1)], ids=case_id)
def test_a_few_tokens_through_more_tiles_than_the_gpu_has_sms(columns):
    layer = Layer(("bfloat16", "mxfp4"), 3, columns, 256, "relu", gated=len(columns) == 2)
    check({"": layer}, FEW, [(1,)])
    check({"": layer}, STREAM, [(16, 1), (16, 2)])


@pytest.mark.gpu
@pytest.mark.memcheck
@pytest.mark.parametrize(
    "kinds",
    [W8A8, ("mxfp8", "mxfp4"), ("fp8_row", "fp8_row"), *(("bfloat16", w) for w in WEIGHTS[:4])],
    ids=case_id,
)
def test_streaming(kinds):
    widest = 256 if kinds[0] == "bfloat16" and "4" in kinds[1] else 128
    check(decoding_layers(kinds, 70, 1184), STREAM, [(16, 1), (64, 3), (widest, 2)])


@pytest.mark.gpu
@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("kernel", "kinds", "variants"),
    [
        (FEW, ("bfloat16", "mxfp4"), [(1,), (4,)]),
        (FEW, ("bfloat16", "nvfp4"), [(2,)]),
        (STREAM, ("fp8_1x128", "mxfp4"), [(32, 1), (96, 3), (128, 2)]),
        (STREAM, ("bfloat16", "nvfp4"), [(64, 2), (192, 1), (256, 1)]),
        (TILED, W8A8, [(256, 2), (256, 1)]),
        (FOLD, W4A8, [(256, 1)]),
    ],
    ids=["few-mxfp4", "few-nvfp4", "W4A8", "W4A16", "tiled", "folded"],
)
def test_experts(kernel, kinds, variants):
    layer = functools.partial(Layer, kinds, 300, k=416, sizes=np.int32([9, 0, 130, 17, 100]))
    n = 203 if kinds[0] == "bfloat16" else 200
    layers = {
        "gate": layer(columns=(n, n), activation="silu", gated=True, biased=(True, True)),
        "bias": layer(columns=(n + 64,), activation="gelu", biased=(True,)),
    }
    check(layers, kernel, variants)


@pytest.mark.gpu
@pytest.mark.memcheck
@pytest.mark.parametrize(
    "busy",
    [{0: 1, 31: 2, 32: 1, 99: 3}, {70: 16}, {5: 9, 40: -3, 64: 30, 65: 2}, {}],
    ids=["rows-left", "one-expert", "too-many", "none"],
)
def test_experts_whose_rows_fit_one_m_tile(busy):
    """The kernel then finds its rows from the sizes, and clears those that no group has."""
    sizes = np.int32([busy.get(group, 0) for group in range(100)])
    layer = Layer(("bfloat16", "mxfp4"), 16, (40, 40), 160, "silu", gated=True, sizes=sizes)
    check({"": layer}, FEW, [(1,), (8,)])


TILES = [(256, 2), (256, 1), (128, 2), (128, 1)]


@pytest.mark.gpu
@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("kernel", "kinds", "m"),
    [(TILED, W8A8, 70), (TILED, W8A8, 300), (FOLD, W4A8, 300)],
    ids=case_id,
)
def test_the_tiled_gemm(kernel, kinds, m):
    layer = functools.partial(Layer, kinds, m, k=1184)
    layers = {
        "siblings": layer(columns=(520, 72, 256), activation="relu", biased=(True, False, True)),
        "residual": layer(columns=(392,), biased=(True,), residual=True, dtype="float16", batch=2),
    }
    check(layers, kernel, TILES)
    gates = {
        name: layer(columns=(328, 328), activation=name, gated=True, biased=(name == "silu",) * 2)
        for name in ACTIVATIONS
    }
    check(gates, kernel, TILES[:2])


@pytest.mark.gpu
@pytest.mark.memcheck
@pytest.mark.parametrize("depth", [11, 12, 40, "zeros", "nan"])
@pytest.mark.parametrize("as_expert", [False, True], ids=["dense", "expert"])
def test_folded_weights_are_exact_however_far_apart_their_scales_lie(depth, as_expert):
    """Each token picks one element, so the product is the weights. One call follows another."""
    machine.require_kernel(FOLD)
    codes = np.random.default_rng(0).integers(0, 16, (264, 160), np.uint8)
    scales = np.full((264, 5), 130, np.uint8)
    usual = oracle.Encoded("mxfp4", codes.copy(), scales.copy())
    scales[133, 1] = {"zeros": 0, "nan": 255}.get(depth) if isinstance(depth, str) else 130 - depth
    codes[133, 32:64] *= depth != "zeros"

    @jax.jit
    def layer(w):
        x, bias = jnp.eye(160, dtype=jnp.bfloat16) * 448, jnp.zeros(264, jnp.bfloat16)
        with pin_kernel(FOLD, TILES[as_expert]):
            if as_expert:
                return jaxmma.ragged_scaled_dot(x, w[None].mT, jnp.int32([160]), recipe="fp8")
            return jaxmma.linear(x, w.mT, bias=bias, recipe="fp8")

    assert machine.handlers(layer.lower(usual.array()))[-1:] == [f"{FOLD}_layer"]
    for weights in (oracle.Encoded("mxfp4", codes, scales), usual):
        expected = 448 * np.eye(160) @ weights.values(np.float64).T
        np.testing.assert_array_equal(np.float64(layer(weights.array())), expected)


@pytest.mark.gpu
@pytest.mark.memcheck
@pytest.mark.parametrize("sizes", [None, np.int32([9, 0, 130, 140])], ids=["dense", "grouped"])
def test_the_tiled_gemm_adds_terms(sizes):
    first, *rest = layers = [Layer(W8A8, 300, (392,), k, sizes=sizes) for k in (1184, 100, 640)]
    terms = tuple(layer.product.operands for layer in rest)
    expected = [sum(layer.expected[0] for layer in layers)]
    assert_none(violations(dataclasses.replace(first.product, terms=terms), expected, TILED, TILES))


@pytest.mark.gpu
@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("kernel", "kinds"),
    [
        ("sm120_mx", ("mxfp8", "mxfp6_e2m3")),
        ("sm120_fp4", ("nvfp4", "nvfp4")),
        ("sm120_fp8", ("fp8_row", "fp8_row")),
        ("sm89_fp8", W8A8),
    ],
    ids=case_id,
)
def test_the_gemm_of_sm_120_and_sm_89(kernel, kinds):
    machine.require_kernel(kernel)
    layer = functools.partial(Layer, kinds, 300, (200,), 440, biased=(True,))
    layers = {
        "bias": layer("silu"),
        "residual": layer("relu2", residual=True, dtype="float16", batch=2),
        "experts": layer("gelu", sizes=np.int32([9, 0, 130, 17, 100])),
    }
    check(layers, kernel, [()])


@pytest.mark.parametrize(
    ("gpu", "format", "recipe", "shape", "expected"),
    [
        ("L4", "fp8_128x128", "fp8", (1000, 512), "sm89_fp8_layer"),
        ("RTX 5090", "nvfp4", "nvfp4", (1000, 512), "sm120_fp4_layer"),
        ("RTX 5090", "mxfp6_e2m3", "mxfp8", (1024, 512), "sm120_mx_layer"),
        ("RTX 5090", "mxfp6_e2m3", "mxfp8", (992, 512), "sm120_mx"),
        ("RTX 5090", "mxfp8", "mxfp8", (1024, 516), "sm120_mx"),
    ],
    ids=case_id,
)
def test_sm_120_and_sm_89_fuse_rows_of_whole_vectors(
    pretend_gpu, gpu, format, recipe, shape, expected
):
    pretend_gpu(gpu, ("89", "120"))
    k, n = shape

    def layer(x, w, bias, residual):
        return jaxmma.linear(x, w, bias=bias, activation="gelu", residual=residual, recipe=recipe)

    args = abstract((256, k)), abstract(shape, format), abstract((n,)), abstract((256, n))
    assert machine.handlers(machine.lower_for_cuda(layer, *args)) == ["quantize", expected]


@pytest.mark.gpu
@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("shape", [(2, 333, 392, 700), (70, 8, 300)], ids=case_id)
def test_square_blocks_on_the_left_swap_the_operands(shape, dtype):
    machine.require_kernel(TILED)
    problem = Problem.drawn(W8A8[::-1], shape, dtype=dtype)
    variants = planner.KERNELS[TILED].variants(problem.product())
    assert (256, 2) in variants  # Which the kernel for column scales does not have.
    assert_none({v: problem.violation(problem.run(TILED, v)) for v in variants})


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", [FEW, STREAM, TILED])
def test_the_epilogue_gets_the_float32_sums(kernel):
    """The bias cancels all that bfloat16 would keep of them."""
    machine.require_kernel(kernel)
    x = np.zeros((16, 256), jnp.bfloat16)
    x[:, 0], x[:, 128] = 448, 448 / 1024
    w = jaxmma.quantize(np.full((256, 128), 448 / 256, np.float32), "fp8_128x128", 0)
    bias, recipe = np.full(128, -784, jnp.bfloat16), None if kernel == FEW else "fp8"
    with pin_kernel(kernel):
        out = jaxmma.linear(x, w, bias=bias, activation="relu", recipe=recipe)
    np.testing.assert_allclose(np.float32(out), 784 / 1024, 2**-7)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kernel", "kinds"),
    [(FEW, ("bfloat16", "nvfp4")), (STREAM, ("bfloat16", "nvfp4")), (TILED, W8A8), (FOLD, W4A8)],
    ids=[FEW, STREAM, TILED, FOLD],
)
def test_handlers_refuse_inconsistent_buffers(kernel, kinds):
    machine.require_kernel(kernel)
    layer = Layer(kinds, 8, (264, 264), 512, "silu", gated=True, biased=(True, True), batch=4)
    variant = {
        FEW: (1,),
        STREAM: (16, 2),
    }.get(kernel, (256, 2))
    call = Call.recorded(lambda product: bind_dots(product, Pin(kernel, variant)), layer.product)
    assert call.name == f"jaxmma_{kernel}_layer"
    check_corruptions(call, unused=("groups", "warps"))


@pytest.mark.gpu
def test_the_handler_of_sm_89_refuses_inconsistent_buffers():
    machine.require_kernel("sm89_fp8")
    layer = Layer(W8A8, 8, (264,), 512, "silu", biased=(True,), residual=True, batch=4)
    call = Call.recorded(lambda product: bind_dots(product, Pin("sm89_fp8")), layer.product)
    assert call.name == "jaxmma_sm89_fp8_layer"
    check_corruptions(call, unused=("groups",))


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", [None, "fp8"])
def test_stacked_layers_at_odd_offsets(recipe):
    """A fused handler has no fallback, so it counts on XLA to align what `scan` slices."""
    x, w, bias = map(families.gaussian, ((5, 96), (3, 96, 96), (3, 96)))
    x, w, bias = (
        x.astype(jnp.bfloat16),
        jaxmma.quantize(w[..., :37], "mxfp4", 1),
        bias[:, :37].astype(jnp.bfloat16),
    )

    def layer(_, own):
        return None, jaxmma.linear(x, own[0], bias=own[1], recipe=recipe)

    out = jax.jit(lambda *stacked: jax.lax.scan(layer, None, stacked)[1])(w, bias)
    x = np.float64(x) if recipe is None else side("fp8_1x128", np.float32(x)).exact
    expected = x @ np.float64(jaxmma.dequantize(w)) + np.float64(bias)[:, None]
    assert_none({"": violation(out, expected, LOOSE)})


def in_tiles(kernel):
    """XLA drops the gate's own call, since the last product has one that quantizes."""
    own = ["quantize", f"{kernel}_layer"]
    return [*own, *own, "quantize", f"{kernel}_hidden", f"{kernel}_layer"]


@pytest.mark.parametrize(
    ("format", "recipe", "tokens", "expected"),
    [
        ("nvfp4", None, 1, [f"{FEW}_layer"] * 3),
        ("mxfp4", None, 64, [f"{STREAM}_layer"] * 3),
        ("mxfp4", "fp8", 16, [f"{STREAM}_layer"] * 3),
        ("fp8_128x128", "fp8", 16, [f"{STREAM}_layer"] * 3),
        ("fp8_128x128", "fp8", 8192, in_tiles(TILED)),
        ("mxfp4", "fp8", 8192, in_tiles(FOLD)),
    ],
    ids=str,
)
def test_hopper_serves_a_block_in_three_launches(pretend_gpu, format, recipe, tokens, expected):
    pretend_gpu()
    width, hidden = 3584, 18944
    shapes = [(width, n) for n in (width, 512, 512, hidden, hidden)] + [(hidden, width)]

    def block(x, bias, *weights):
        q, k, v = jaxmma.linear(x, weights[:3], bias=(bias, None, None), recipe=recipe)
        return jaxmma.mlp(q, *weights[3:], residual=x, recipe=recipe), k, v

    args = abstract((tokens, width)), abstract((width,)), *(abstract(s, format) for s in shapes)
    program = machine.lower_for_cuda(block, *args)
    assert machine.handlers(program) == expected
    assert not any(f"stablehlo.{op}" in program.as_text() for op in ("add", "concatenate", "pad"))


def rotated_weight(w, format):
    x = jax.ShapeDtypeStruct((1, w.shape[0]), jnp.bfloat16)
    return jaxmma.quantize_weights(
        lambda w, x: x @ w, w, x, format=format, hadamard=True, progress=False
    )


@pytest.mark.gpu
@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("kernel", "recipe", "tokens"),
    [
        (FEW, None, 9),
        (FEW, None, 3),
        (STREAM, None, 21),
        (STREAM, "fp8", 21),
        (STREAM, "mxfp8", 21),
    ],
)
@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_kernels_rotate_as_xla_does(kernel, format, recipe, tokens):
    machine.require_kernel(kernel)
    # On this grid a rotation's sums are exact in float32, in any order.
    x = np.asarray(np.round(families.gaussian((tokens, 1184)) * 32) / 32, jnp.bfloat16)
    w = rotated_weight(families.gaussian((1184, 140), 1).astype(jnp.bfloat16), format)
    with pin_kernel(kernel, (32, 2) if kernel == STREAM else (1,)):
        fused = jax.jit(functools.partial(jaxmma.linear, recipe=recipe)).lower(x, w)
        expected = jaxmma.scaled_dot(rotate(x, -1, w.array.format.block[1]), w.array, recipe=recipe)
    assert machine.handlers(fused) == [f"{kernel}_layer"]
    assert "dot(" not in fused.compile().as_text()
    np.testing.assert_array_equal(fused.compile()(x, w), expected)


@pytest.mark.parametrize("recipe", [None, "fp8"])
def test_hopper_rotates_a_few_tokens_in_their_product(pretend_gpu, recipe):
    w = rotated_weight(np.ones((512, 256), jnp.bfloat16), "mxfp4")
    pretend_gpu()
    program = machine.lower_for_cuda(
        functools.partial(jaxmma.linear, recipe=recipe), abstract((4, 512)), w
    )
    (call,) = (line for line in program.as_text().splitlines() if "custom_call @jaxmma" in line)
    assert f"{STREAM if recipe else FEW}_layer" in call
    assert "rotation = 32" in call
