"""The route through the dequantizer and XLA's product. With a GPU, the common suite runs it too.

The CPU has a dequantizer of the same name, so here the route runs on whichever device is the
default. Only the portable GEMM, which it falls back on, is replaced.
"""

import dataclasses
import math
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import families
import jaxmma
import machine
import oracle
from jaxmma._src.backends import planner
from jaxmma._src.backends.cuda import dequant_dot, sm80
from jaxmma._src.backends.xla.dot import xla_dot
from problems import Problem, Side, case_id, check_all

ROUTE = dequant_dot.SM80_DEQUANT_DOT.name
BLOCK_FP8 = ("fp8_1x128", "fp8_128x128")


@pytest.fixture
def route(monkeypatch):
    """Runs problems on the route alone. Gives a list that grows each time that it falls back."""
    fallbacks = []

    def exact(product, variant):
        jax.debug.callback(lambda: fallbacks.append(True))
        return xla_dot(product, "cpu")

    anywhere = dataclasses.replace(dequant_dot.SM80_DEQUANT_DOT, unavailable=lambda target: None)
    monkeypatch.setitem(planner.KERNELS, ROUTE, anywhere)
    monkeypatch.setattr(
        sm80, "SM80_DEQUANT_GEMM", dataclasses.replace(sm80.SM80_DEQUANT_GEMM, run=exact)
    )
    monkeypatch.setattr(Problem, "kernels", lambda self: [ROUTE])
    # A new context keeps the programs of these tests and of others apart in JAX's caches.
    with jax.make_user_context(None)(object()):
        yield fallbacks


@pytest.mark.native
@pytest.mark.parametrize(
    "kinds",
    [
        BLOCK_FP8,
        ("fp8_1x128", "fp8_1x128"),
        ("fp8_row", "fp8_128x128"),
        ("nvfp4", "nvfp4"),
        ("float32", "fp8_128x128"),
    ],
    ids=case_id,
)
def test_every_family(route, kinds):
    check_all({name: Problem.drawn(kinds, (72, 136, 640), name) for name in families.FAMILIES})


@pytest.mark.native
def test_a_real_layer_stays_in_float16(route, layer_products):
    check_all({name: Problem.rounded(BLOCK_FP8, xs) for name, xs in layer_products.items()})
    jax.effects_barrier()
    assert not route


@pytest.mark.native
@pytest.mark.parametrize(("span", "falls_back"), [(20, False), (21, True), (40, True)])
def test_scales_too_far_apart_for_float16_take_the_exact_gemm(route, span, falls_back):
    """Both blocks of a row matter equally, so one that lost its bits would show."""
    sides = []
    for seed, exponents in enumerate(([0, -span], [-span, 0])):
        encoded = oracle.quantize(families.gaussian((72, 256), seed), "fp8_1x128")
        mantissas = np.frexp(encoded.scales)[0]
        sides.append(Side.of(dataclasses.replace(encoded, scales=np.ldexp(mantissas, exponents))))
    Problem(*sides).check()
    jax.effects_barrier()
    assert bool(route) == falls_back


@pytest.mark.native
def test_nan_zeros_and_extreme_magnitudes_stay_in_float16(route):
    x, w = families.operands("gaussian", (2, 67, 131, 301))
    marked = x.copy()
    marked[0, 5, 300], marked[1, 3], marked[1, 4, :128] = np.nan, 0, 0
    cases = {"marked": (marked, w), "apart": (x * 1e30, w * 1e-30), "tiny": (x * 1e-16, w * 1e-16)}
    check_all({name: Problem.rounded(BLOCK_FP8, operands) for name, operands in cases.items()})
    jax.effects_barrier()
    assert not route


@pytest.mark.native
@pytest.mark.parametrize(
    ("kinds", "shape", "dtype"),
    [
        (BLOCK_FP8, (300, 421, 130), "float32"),
        (("fp8_row", "nvfp4_16x16"), (421, 300, 130), "bfloat16"),
        (("float32", "nvfp4"), (7, 40, 50, 130), "bfloat16"),
    ],
    ids=case_id,
)
def test_chunks_cover_the_result(route, monkeypatch, kinds, shape, dtype):
    monkeypatch.setattr(dequant_dot, "BUFFER_BYTES", 4 * 128 * 128)
    monkeypatch.setattr(dequant_dot, "_MANY_OUTPUTS", 2**12)
    with mock.patch.object(dequant_dot, "_multiply", wraps=dequant_dot._multiply) as multiply:
        Problem.drawn(kinds, shape, dtype=dtype).check()
    assert multiply.call_count > 1
    assert all(math.prod(call.args[0].shape) <= 128 * 128 for call in multiply.call_args_list)


@pytest.mark.native
def test_a_long_odd_k_is_added_in_pieces(route):
    Problem.drawn(("mxfp8", "mxfp4"), (4, 16, 33001), "positive").check()


def stored(format, n, k):
    return jax.eval_shape(
        lambda w: jaxmma.quantize(w, format, 0), jax.ShapeDtypeStruct((k, n), jnp.bfloat16)
    )


@pytest.mark.parametrize(("format", "recipe"), [("mxfp4", None), ("fp8_128x128", "fp8")])
def test_the_few_token_kernel_hands_over_once(pretend_gpu, format, recipe):
    pretend_gpu("A100")
    w = stored(format, 14336, 4096)
    kernels = [
        jaxmma.explain(jax.ShapeDtypeStruct((m, 4096), jnp.bfloat16), w, recipe=recipe).kernel
        for m in range(16, 257, 16)
    ]
    few = kernels.count("sm80_weight_only")
    assert 2 <= few <= 8
    assert kernels[few:] == [ROUTE] * (len(kernels) - few)


@pytest.mark.parametrize("kinds", [BLOCK_FP8, ("mxfp8", "mxfp4")], ids=case_id)
def test_it_lowers_inside_shard_map(pretend_gpu, monkeypatch, kinds):
    """The loop's carry and both branches must vary along the same axes."""
    pretend_gpu("A100")
    monkeypatch.setattr(dequant_dot, "BUFFER_BYTES", 2**18)
    device = jax.sharding.get_abstract_mesh().abstract_device
    mesh = jax.sharding.AbstractMesh(
        (2,), ("data",), (jax.sharding.AxisType.Auto,), abstract_device=device
    )

    @jax.shard_map(
        mesh=mesh, in_specs=(jax.P(), jax.P(None, "data")), out_specs=jax.P(None, "data")
    )
    def layer(x, w):
        x = jaxmma.quantize(x, kinds[0])
        return jaxmma.scaled_dot(x, jaxmma.quantize(w, kinds[1], 0))

    operands = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((2048, 512), (512, 4096)))
    with jax.sharding.use_abstract_mesh(mesh):
        program = machine.lower_for_cuda(layer, *operands)
    assert machine.products(program) == [ROUTE]
    assert "stablehlo.while" in program.as_text()
