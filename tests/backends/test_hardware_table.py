"""docs/hardware.md says how each layer runs on each GPU. A failure shows the right row."""

import contextlib
import functools
import pathlib

import jax
import jax.numpy as jnp
import pytest

import jaxmma
import machine
from jaxmma._src.backends import planner
from jaxmma._src.core.recipe import PRESETS

pytestmark = pytest.mark.filterwarnings("error::jaxmma.SlowPathWarning")

PAGE = pathlib.Path(__file__).parents[2] / "docs" / "hardware.md"
BUILD = ("80", "86", "89", "90a", "100", "120")
GPUS = ("A100", "L4", "H100", "B200", "RTX 5090")
TOKENS = (1, 256, 4096)
WIDTH, HIDDEN = 4096, 14336
EXPERTS, TOP_K, EXPERT_WIDTH = 32, 4, 2048
# The format of the weights, and the recipe for the activations.
SERVED = {
    "W8A8, block FP8": ("fp8_128x128", "fp8"),
    "W4A8, MX": ("mxfp4", "mxfp8"),
    "W4A4, NVFP4": ("nvfp4", "nvfp4"),
    "W8A16, block FP8": ("fp8_128x128", None),
    "W4A16, MXFP4": ("mxfp4", None),
}
ROUTES = {
    **dict.fromkeys(("sm89_fp8", "sm90_fp8", "sm90_mxfp8", "sm90_mx_fold"), "narrow"),
    "sm100_block_scaled": "narrow",
    **dict.fromkeys(("sm100_fp8", "sm120_fp4", "sm120_mx", "sm120_fp8"), "narrow"),
    **dict.fromkeys(("sm80_weight_only", "sm90_stream"), "packed"),
    **dict.fromkeys(("sm80_dequant_dot", "sm80_bf16", "sm90_bf16", "sm100_bf16"), "16-bit"),
}


def has_tensor_cores(gpu, recipe):
    """Whether the GPU has an instruction for a recipe's operands."""
    if recipe is None or gpu == "A100":
        return False
    return recipe.startswith("fp8") or gpu in ("B200", "RTX 5090")


def array(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


@functools.cache
def weight(format, *shape):
    w = array(*shape)
    return jax.eval_shape(lambda w: jaxmma.quantize(w, format, -2), w) if format else w


def linear(tokens, format):
    return jaxmma.linear, (array(tokens, WIDTH), weight(format, WIDTH, HIDDEN)), ()


def moe(tokens, format):
    w = weight(format, EXPERTS, EXPERT_WIDTH, EXPERT_WIDTH)
    routing = array(tokens, TOP_K, dtype=jnp.int32), array(tokens, TOP_K)
    return jaxmma.moe, (array(tokens, EXPERT_WIDTH), w, w, w), routing


@pytest.fixture
def routes(pretend_gpu, monkeypatch):
    """A function that lowers a program for a GPU, and names its products' routes."""
    chosen, choose = set(), planner.choose

    def record(*arguments):
        plan = choose(*arguments)
        chosen.add(plan.kernel)
        return plan

    monkeypatch.setattr(planner, "choose", record)

    def routes(gpu, recipe, function, *args):
        pretend_gpu(gpu, BUILD)
        chosen.clear()
        program = machine.lower_for_cuda(function, *args)
        assert chosen <= set(ROUTES)
        calls = " ".join(machine.handlers(program)).replace("dequantize", "sm80_dequant_dot")
        # A layer is planned whole, and again in parts if its kernel cannot fuse them.
        found = {ROUTES[kernel] for kernel in chosen if kernel in calls}
        assert found and not (has_tensor_cores(gpu, recipe) and "16-bit" in found), (gpu, chosen)
        return " + ".join(sorted(found))

    return routes


def assert_listed(*cells):
    row = f"| {' | '.join(cells)} |"
    text = PAGE.read_text()
    assert f"| {' | '.join(GPUS)} |" in text
    if row not in text.splitlines():
        pytest.fail(f"{PAGE.name} should have this row:\n{row}", pytrace=False)


@pytest.mark.parametrize("recipe", PRESETS)
@pytest.mark.parametrize("layer", [linear, moe])
def test_training(routes, layer, recipe):
    function, operands, rest = layer(TOKENS[-1], None)

    def loss(operands, rest):
        return function(*operands, *rest, recipe=recipe).sum()

    step = jax.value_and_grad(jax.jit(loss))
    quantizes_slowly = layer is moe and recipe in ("fp8_row", "fp8_tensor")
    warns = pytest.warns(jaxmma.SlowPathWarning, match="scales of their own")
    with warns if quantizes_slowly else contextlib.nullcontext():
        cells = [routes(gpu, recipe, step, operands, rest) for gpu in GPUS]
    assert_listed(f"`{layer.__name__}`", f'`"{recipe}"`', *cells)


@pytest.mark.parametrize("name", SERVED)
@pytest.mark.parametrize("layer", [linear, moe])
def test_serving(routes, layer, name):
    format, recipe = SERVED[name]

    def cell(gpu):
        for tokens in TOKENS:
            function, operands, rest = layer(tokens, format)
            yield routes(gpu, recipe, functools.partial(function, recipe=recipe), *operands, *rest)

    assert_listed(f"`{layer.__name__}`", name, *(", ".join(cell(gpu)) for gpu in GPUS))
