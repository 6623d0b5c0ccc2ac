"""What XLA's GPU compiler makes of jaxmma's programs. It compiles for H100s that need not exist."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import P

import gpu_compiler
import jaxmma
from abstract import K, M, N, abstract, bfloat16, operands
from benchmarks.collectives import collectives
from gpu_compiler import Compiled, placed
from jaxmma._src.backends import debug
from jaxmma._src.backends.cuda import dequant_dot
from layers import step
from problems import case_id

pytestmark = pytest.mark.filterwarnings("error::jaxmma.SlowPathWarning")
both_kinds = pytest.mark.parametrize("kind", ["Explicit", "Auto"])
MX = ("mxfp8", "mxfp8")


@pytest.fixture(autouse=True)
def compiler():
    gpu_compiler.require()


def on_one_gpu(tree, gpus=None):
    return placed(tree, jax.sharding.SingleDeviceSharding((gpus or gpu_compiler.devices())[-1]))


def weights(format, *shape):
    return abstract(shape, format, -2)


@pytest.mark.parametrize(
    ("kinds", "kernel"),
    [
        (("fp8_1x128", "fp8_128x128"), "sm90_fp8"),
        (MX, "sm90_mx_fold"),
        (("bfloat16", "nvfp4"), "sm90_bf16"),
    ],
    ids=case_id,
)
def test_a_product_is_one_call_that_reads_its_operands_in_place(kinds, kernel):
    args = on_one_gpu(operands(kinds))
    program = Compiled(jaxmma.scaled_dot, *args)
    assert program.custom_calls() == [kernel] == [jaxmma.explain(*args).kernel]
    assert program.passes_over(M * K // 128) == []


@pytest.mark.parametrize(
    ("format", "kernel"), [("fp8_128x128", "sm90_fp8"), ("mxfp4", "sm90_mx_fold")]
)
def test_a_served_gate_runs_once_and_quantizes_its_result(format, kernel):
    def block(x, *weights):
        return jaxmma.mlp(x, *weights, residual=x, recipe="fp8")

    shapes = (2048, 8192), (2048, 8192), (8192, 2048)
    args = bfloat16(2, 4096, 2048), *(weights(format, *shape) for shape in shapes)
    program = Compiled(block, *on_one_gpu(args))
    assert program.custom_calls() == ["quantize", f"{kernel}_hidden", f"{kernel}_layer"]
    assert program.passes_over(8192 * 16) == []


@both_kinds
@pytest.mark.parametrize("devices", [1, 2])
def test_a_served_gate_quantizes_on_a_mesh_of_one_device_and_in_shard_map(kind, devices):
    def block(x, *weights):
        return jaxmma.mlp(x, *weights, recipe="fp8")

    mesh = gpu_compiler.mesh(kind, (devices, 1), gpu_compiler.devices()[:devices])
    stored = (weights("fp8_128x128", *shape) for shape in [(2048, 8192)] * 2 + [(8192, 2048)])
    args = bfloat16(8192, 2048), *stored
    specs = P("data"), P(), P(), P()
    shardings = tuple(jax.NamedSharding(mesh, spec) for spec in specs)
    if devices > 1:
        block = jax.shard_map(block, mesh=mesh, in_specs=specs, out_specs=P("data"))
    program = Compiled(block, *placed(args, shardings))
    assert program.custom_calls() == ["quantize", "sm90_fp8", "sm90_fp8_hidden"]


@pytest.mark.parametrize(
    ("format", "recipe", "k"), [("nvfp4", None, 4096), ("mxfp4", "mxfp8", 28672)]
)
def test_other_gpus_dequantize_straight_into_xlas_product(format, recipe, k):
    """Only pieces of a long K leave sums to add."""
    args = on_one_gpu((bfloat16(1024, k), weights(format, k, 4096)))
    with debug.plan_for(80):
        program = Compiled(functools.partial(jaxmma.scaled_dot, recipe=recipe), *args)
    assert "dequantize" in program.custom_calls()
    assert program.passes_over(2 * 1024 * 4096 + 1) == []
    assert (program.passes_over(1024 * 4096) != []) == (k > 16384)


def test_huge_weights_are_dequantized_in_chunks():
    args = on_one_gpu((bfloat16(512, 8192), weights("mxfp4", 8192, 128256)))
    with debug.plan_for(80):
        program = Compiled(jaxmma.scaled_dot, *args)
    assert "dequantize" in program.custom_calls()
    assert program.executable.memory_analysis().temp_size_in_bytes < 1.5 * dequant_dot.BUFFER_BYTES


def test_weights_that_are_blocked_along_the_wrong_axis_are_copied():
    """This shows that the other tests would see a copy."""
    w = jax.eval_shape(lambda w: jaxmma.quantize(w, "mxfp8"), bfloat16(K, N))
    with pytest.warns(jaxmma.SlowPathWarning):
        program = Compiled(jaxmma.scaled_dot, *on_one_gpu((bfloat16(M, K), w)))
    assert program.passes_over(K * N) != []


@pytest.mark.parametrize(("tokens", "kernel"), [(1, "sm80_weight_only"), (64, "sm90_stream")])
@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "fp8_128x128"])
def test_few_tokens_copy_no_weights(format, tokens, kernel):
    w = weights(format, K, N)
    program = Compiled(jaxmma.scaled_dot, *on_one_gpu((bfloat16(tokens, K), w)))
    assert program.custom_calls() == [kernel]
    assert program.passes_over(K * N // 32) == []
    assert program.executable.memory_analysis().temp_size_in_bytes < w.nbytes / 2


def test_a_ragged_product_copies_no_experts():
    args = bfloat16(64, K), weights("mxfp4", 8, K, N), jax.ShapeDtypeStruct((8,), jnp.int32)
    program = Compiled(jaxmma.ragged_scaled_dot, *on_one_gpu(args))
    assert program.custom_calls() == ["sm80_weight_only_grouped"]
    assert program.passes_over(K * N // 32) == []


@pytest.mark.parametrize(
    ("recipe", "kernel"),
    [
        ("mxfp8", "sm90_mxfp8"),
        ("mxfp6", "sm90_mx_fold"),
        ("fp8", "sm90_fp8"),
        ("nvfp4", "sm90_bf16"),
    ],
)
def test_a_training_step_is_three_quantizers_and_three_products(recipe, kernel):
    args = on_one_gpu((bfloat16(M, K), bfloat16(K, N), bfloat16(M, N)))
    program = Compiled(step(recipe), *args)
    assert program.custom_calls() == ["quantize_both_axes"] * 3 + [kernel] * 3
    assert program.passes_over(M * N // 2) == []


@pytest.mark.parametrize("given", ["arguments", "in_shardings", "context"])
@both_kinds
def test_each_mesh_gets_the_kernels_of_its_own_gpus(kind, given):
    args = operands(MX)

    def compiled(gpus):
        mesh = gpu_compiler.mesh(kind, gpus=gpus)
        specs = args[0].storage_spec(P("data")), args[1].storage_spec(P(None, "model"))
        shardings = jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), specs)
        if given == "in_shardings":
            return Compiled(jaxmma.scaled_dot, *args, in_shardings=shardings)
        with jax.set_mesh(mesh if given == "context" else None):
            return Compiled(jaxmma.scaled_dot, *placed(tuple(args), shardings))

    hopper = compiled(gpu_compiler.devices())
    assert hopper.custom_calls() == ["sm90_mx_fold"]
    assert f"bf16[1,{M // 4},{N // 2}]" in hopper.text
    assert collectives(hopper.text) == []
    (product,) = compiled(gpu_compiler.devices("Tesla T4", (7, 5), 40)).custom_calls()
    assert "cublas" in product


def moves(program):
    """The sorted (kind, dtype, bytes, devices) of the collectives."""
    return sorted(map(tuple, collectives(program.text)))


@both_kinds
def test_fsdp_gathers_packed_weights(kind):
    w = weights("mxfp4", K, N)
    with jax.set_mesh(gpu_compiler.mesh(kind, (8, 1))):
        args = placed((bfloat16(8 * M, K), w), (P("data"), w.storage_spec(P(None, "data"))))
        program = Compiled(functools.partial(jaxmma.scaled_dot, out_sharding=P("data")), *args)
    assert program.custom_calls() == ["sm90_bf16"]
    assert moves(program) == [("all-gather", "u8", K * N // n, 8) for n in (32, 2)]


@both_kinds
def test_a_training_step_on_a_2d_mesh_gathers_codes_and_sums_floats(kind):
    x, w, y = P("data"), P("data", "model"), P("data", "model")
    with jax.set_mesh(gpu_compiler.mesh(kind)):
        args = placed((bfloat16(4 * M, K), bfloat16(K, N), bfloat16(4 * M, N)), (x, w, y))
        program = Compiled(step("mxfp8", y), *args, out_shardings=(y, x, w))
    assert program.custom_calls() == ["quantize_both_axes"] * 3 + ["sm90_mxfp8"] * 3
    share = K * N // 2
    assert moves(program) == [
        *[("all-gather", "u8", share // 32, 4)] * 2,
        *[("all-gather", "u8", share, 4)] * 2,
        ("all-reduce", "bf16", 2 * M * K, 2),
        ("reduce-scatter", "bf16", 2 * share, 4),
    ]
