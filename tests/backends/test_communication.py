"""What Llama layers send, copy and hold on 8 and 64 H100s, as XLA's GPU compiler plans it."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from jax import P, lax

import gpu_compiler
import jaxmma
from abstract import bfloat16
from benchmarks import sharded_llama
from benchmarks.collectives import collectives
from gpu_compiler import Compiled, placed
from layers import pulled_back

pytestmark = pytest.mark.filterwarnings("error::jaxmma.SlowPathWarning")
both_kinds = pytest.mark.parametrize("kind", ["Explicit", "Auto"])
step = functools.cache(sharded_llama.step)
dot = functools.partial(jaxmma.scaled_dot, recipe="mxfp8")
MIB = 2**20


@pytest.fixture(autouse=True)
def compiler():
    gpu_compiler.require()


def result_shapes(program, handler):
    """Those of the first result of each call."""
    found = re.findall(rf'= \(?\w+\[([\d,]+)\].*target="jaxmma_{handler}"', program.text)
    return sorted(tuple(map(int, shape.split(","))) for shape in found)


@pytest.mark.parametrize(("kind", "autocast"), [("Explicit", False), ("Auto", True)])
def test_fsdp_and_tensor_parallelism(kind, autocast):
    ours, plain = step(kind, (4, 2), "mxfp8", autocast=autocast), step("Explicit", (4, 2), None)
    assert 0 < ours.sent() <= plain.sent()
    assert 0 < ours.count("all-reduce") <= plain.count("all-reduce") == 8
    assert ours.sent("all-reduce") <= plain.sent("all-reduce") == 256 * MIB


@both_kinds
def test_fsdp_on_64_gpus(kind):
    ours, plain = step(kind, (64, 1), "mxfp8"), step("Explicit", (64, 1), None)
    assert 0 < ours.sent() <= 0.72 * plain.sent()
    assert ours.copied <= 450 * MIB
    assert ours.temporary <= 1.1 * plain.temporary


def test_microbatches_share_one_all_reduce():
    def gradient(w, xs):
        def add(total, x):
            return total + jax.grad(lambda w: dot(x, w).astype(jnp.float32).var())(w), None

        w = jax.reshard(w, P(reduced={"data"}))
        zeros = jnp.zeros(w.shape, w.dtype, out_sharding=P(unreduced={"data"}))
        return jax.reshard(lax.scan(add, zeros, xs, unroll=True)[0], P())

    with jax.set_mesh(gpu_compiler.mesh("Explicit", (8, 1))):
        args = placed((bfloat16(4096, 4096), bfloat16(8, 8 * 1024, 4096)), (P(), P(None, "data")))
        program = Compiled(gradient, *args)
    large = [tuple(each) for each in collectives(program.text) if each.size > 64]
    assert large == [("all-reduce", "bf16", 2 * 4096 * 4096, 8)]


def test_a_differentiated_scan_quantizes_its_weights_once():
    def loss(w, xs):
        return lax.map(lambda x: dot(x, w).astype(jnp.float32).var(), xs).sum()

    one = jax.sharding.SingleDeviceSharding(gpu_compiler.devices()[0])
    args = placed((bfloat16(4096, 2048), bfloat16(8, 1024, 4096)), one)
    loops, entry = Compiled(jax.grad(loss, (0, 1)), *args).text.split("\nENTRY ")
    assert entry.count('"jaxmma_quantize_both_axes"') == 1
    assert loops.count('"jaxmma_quantize_both_axes"') == 2  # Those of x and dy.


@pytest.mark.parametrize("way", ["vjp", "unroll"])
def test_a_scan_of_gradients_can_quantize_its_weights_once(way):
    def gradient(w, xs):
        def add(unused, total, x):
            return total + jax.grad(lambda w: dot(x, w).astype(jnp.float32).var())(w), unused

        def accumulate(unused):
            zeros = jnp.zeros(w.shape, w.dtype, out_sharding=P(unreduced={"data"}))
            return lax.scan(functools.partial(add, unused), zeros, xs, unroll=way == "unroll")[::-1]

        w = jax.reshard(w, P(reduced={"data"}))
        found = jax.vjp(accumulate, 0.0, has_aux=True) if way == "vjp" else accumulate(0.0)
        return jax.reshard(found[-1], P())

    with jax.set_mesh(gpu_compiler.mesh("Explicit", (8, 1))):
        args = placed((bfloat16(4096, 2048), bfloat16(3, 8 * 1024, 4096)), (P(), P(None, "data")))
        program = Compiled(gradient, *args)
    quantized_w = r'u8\[1,2048,4096\].* custom-call\(.*target="jaxmma_quantize'
    assert [len(re.findall(quantized_w, part)) for part in program.text.split("\nENTRY ")] == [0, 1]
    assert (" while(" in program.text) == (way == "vjp")
    assert [each.kind for each in collectives(program.text) if each.size > 64] == ["all-reduce"]


@pytest.mark.parametrize("shape", [(1, 8), (2, 4)])
def test_auto_axes_keep_the_batch_and_the_sequence_split(shape):
    tokens, batch = P("data", "model"), 2 * shape[0]
    with jax.set_mesh(gpu_compiler.mesh("Auto", shape)):
        x = bfloat16(batch, 32768 // batch, 4096)
        args = placed(
            (x, bfloat16(4096, 1024), bfloat16(*x.shape[:2], 1024)), (tokens, P(), tokens)
        )
        program = Compiled(functools.partial(pulled_back, dot), *args)
    shares = [(1, 1024, 4096), (1, 4096, 1024), (1, 4096, 4096)]  # The wgrad's sides are swapped.
    assert result_shapes(program, "sm90_mxfp8") == shares
    assert [each.kind for each in collectives(program.text)] == ["all-reduce"]
    assert [x for x in program.passes_over(4096 * 1024) if "all-reduce" not in x.opcode] == []


@both_kinds
def test_a_ragged_product_is_split(kind):
    def train(x, w, dy, sizes):
        layer = functools.partial(jaxmma.ragged_scaled_dot, group_sizes=sizes, recipe="mxfp8")
        return pulled_back(layer, x, w, dy)

    x, w, y = P("data"), P(None, "data", "model"), P("data", "model")
    args = bfloat16(65536, 2048), bfloat16(8, 2048, 4096), bfloat16(65536, 4096)
    with jax.set_mesh(gpu_compiler.mesh(kind)):
        args = placed((*args, jax.ShapeDtypeStruct((8,), jnp.int32)), (x, w, y, P()))
        program = Compiled(train, *args, out_shardings=(y, x, w))
    shares = [(1, 16384, 2048), (1, 16384, 2048), (8, 2048, 2048)]
    assert result_shapes(program, "sm90_mx_fold_grouped") == shares
    assert {each[:2] for each in collectives(program.text)} == {
        ("all-gather", "u8"),
        ("all-reduce", "bf16"),
        ("reduce-scatter", "bf16"),
    }
