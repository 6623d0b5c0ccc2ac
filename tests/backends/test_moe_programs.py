"""What XLA's GPU compiler makes of `moe`: what it launches, reads and holds."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import pytest

import gpu_compiler
import jaxmma
from benchmarks import moe as benchmark
from benchmarks import suites
from benchmarks.training import peak_bytes
from mixtures import Layer, routings, with_gradients

pytestmark = pytest.mark.filterwarnings("error::jaxmma.SlowPathWarning")
G, TOP_K, WIDTH, HIDDEN = 32, 4, 1024, 512
EXPERT = WIDTH * HIDDEN
# Rows that go straight into their transposed order, each thread reading from another.
STRIDED_GATHER = re.compile(r"bf16\[\d+,1,\d+\]{0,2,1} gather\(")


@pytest.fixture(autouse=True)
def compiler():
    gpu_compiler.require()


def compiled(function, *args):
    device = jax.sharding.SingleDeviceSharding(gpu_compiler.devices()[0])
    return gpu_compiler.Compiled(function, *gpu_compiler.placed(args, device))


def serving(tokens, format=None, recipe=None, stored_transposed=False):
    def moe(x, *rest):
        experts = [w.mT if stored_transposed else w for w in rest[:3]]
        return jaxmma.moe(x, *experts, *rest[3:], recipe=recipe)

    job = benchmark.Job(tokens, G, TOP_K, WIDTH, HIDDEN)
    experts = [matrix.abstract for matrix in job.matrices(format)]
    if stored_transposed:
        experts = jax.eval_shape(lambda ws: [w.mT for w in ws], experts)
    x = jax.ShapeDtypeStruct((tokens, WIDTH), jnp.bfloat16)
    choices = (jax.ShapeDtypeStruct((tokens, TOP_K), dtype) for dtype in (jnp.int32, jnp.float32))
    return compiled(moe, x, *experts, *choices)


def entry(program):
    return program.text[program.text.index("ENTRY") :]


def fusions(program):
    return entry(program).count(" fusion(")


def quantized_sizes(program):
    """How many codes each call of the ordinary quantizer writes."""
    shapes = re.findall(r'= \(u8\[([\d,]+)\].*"jaxmma_quantize"', program.text)
    return sorted(math.prod(map(int, shape.split(","))) for shape in shapes)


@pytest.mark.parametrize(("tokens", "most"), [(1, 3), (64, 5)])
def test_few_tokens_take_few_launches(tokens, most):
    program = serving(tokens, "mxfp4")
    assert program.custom_calls() == ["sm80_weight_only_grouped", "sm80_weight_only_layer"]
    assert 0 < fusions(program) <= most and " while(" not in program.text


@pytest.mark.parametrize("stored_transposed", [False, True])
def test_one_token_reads_plain_experts_in_place(stored_transposed):
    program = serving(1, stored_transposed=stored_transposed)
    assert program.custom_calls() == [] and fusions(program) <= 6
    assert program.executable.memory_analysis().temp_size_in_bytes < EXPERT
    # Each sum runs along the axis that is K in memory, so neighbouring threads read neighbours.
    axes = re.findall(rf"f32\[{TOP_K},\d+\]\S* reduce\(.*dimensions={{(\d)}}", program.text)
    assert set(axes) == {"2" if stored_transposed else "1"}


def test_one_token_splits_a_long_k_among_more_ctas():
    job = benchmark.Job(1, G, TOP_K, 4096, HIDDEN)
    function, args = benchmark.traced(job, benchmark.SERVING_ROWS["no-recipe"])
    program = compiled(function, *args)
    assert re.search(rf"f32\[{TOP_K},4,{HIDDEN}\]\S* reduce\(", program.text)
    assert fusions(program) <= 6 * job.calls


@pytest.mark.parametrize(("row", "kernel"), [("w4a8", "mx_fold"), ("w8a8", "fp8")])
def test_the_gate_of_a_prefill_quantizes_the_hidden_layer(row, kernel):
    job = benchmark.Job(3000, 16, TOP_K, 2048, 3584)
    function, args = benchmark.traced(job, benchmark.SERVING_ROWS[row])
    program = compiled(function, *args)
    products = [name for name in program.custom_calls() if name.startswith("sm90")]
    assert len(products) == 2 and f"sm90_{kernel}_hidden" in products
    assert quantized_sizes(program) == [job.tokens * job.width]


def test_a_recipe_quantizes_each_token_once_and_no_idle_expert():
    assert quantized_sizes(serving(2, recipe="fp8")) == [2 * WIDTH, *[2 * TOP_K * EXPERT] * 3]


@pytest.mark.parametrize("recipe", [None, "fp8_row"])
def test_nothing_scatters(recipe):
    def step(layer, ids):
        return with_gradients(functools.partial(Layer.moe, recipe=recipe), layer, ids)

    layer = Layer.drawn(520, 8, 4, gated=False, biased=True, dtype="bfloat16")
    text = compiled(step, layer, routings(520, 8, 4)["random"]).text
    assert '"jaxmma_sort_choices"' in text and " gather(" in text and " sort(" not in text
    assert " scatter(" not in text and " while(" not in text
    assert not STRIDED_GATHER.search(text)


@pytest.mark.parametrize("stored_transposed", [False, True])
def test_plain_experts_and_their_rows_are_read_and_written_in_place(stored_transposed):
    def step(x, w, sizes, dy):
        def product(x, w):
            return jaxmma.ragged_scaled_dot(x, w.mT if stored_transposed else w, sizes)

        out, pull_back = jax.vjp(product, x, w)
        return out, pull_back(dy)

    experts = (G, HIDDEN, WIDTH) if stored_transposed else (G, WIDTH, HIDDEN)
    shapes = (256, WIDTH), experts, (256, HIDDEN)
    x, w, dy = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes)
    program = compiled(step, x, w, jax.ShapeDtypeStruct((G,), jnp.int32), dy)
    assert program.custom_calls() == ["sm90_bf16_grouped", *["sm90_bf16_mn_major_grouped"] * 2]
    assert program.passes_over(256 * HIDDEN) == []


@pytest.mark.parametrize(
    ("recipe", "stored_transposed"), [(None, False), (None, True), ("fp8", True)]
)
def test_a_layer_copies_no_expert(recipe, stored_transposed):
    program = serving(256, recipe=recipe, stored_transposed=stored_transposed)
    assert program.passes_over(G * EXPERT) == []


@functools.cache
def training(row):
    function, args = benchmark.traced(benchmark.Job(*suites.SMALL_EXPERTS, trains=True), row)
    return compiled(function, *args)


@pytest.mark.parametrize("name", ["fp8", "mxfp8", "no-recipe"])
def test_training_takes_less_memory_than_in_bfloat16(name):
    own, joined = training(benchmark.TRAINING_ROWS[name]), training(benchmark.BASELINES[1])
    assert peak_bytes(own.executable) < peak_bytes(joined.executable)
    assert " scatter(" not in own.text


@pytest.mark.parametrize("name", ["fp8", "mxfp8"])
def test_training_writes_no_16_bit_copy_of_the_tokens(name):
    program, job = training(benchmark.TRAINING_ROWS[name]), benchmark.Job(*suites.SMALL_EXPERTS)
    assert program.custom_calls().count("quantize_copies") == 2
    assert not re.search(r'= bf16.*"jaxmma_copy_tokens"', program.text)
    written = (
        x for x in program.passes_over(job.rows * job.hidden) if f"{x.name} = " in entry(program)
    )
    assert list(written) == []
