"""A served MLP whose gate quantizes the hidden layer in its epilogue."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import families
import jaxmma
import machine
from abstract import abstract
from jaxmma._src.backends.debug import pin_kernel
from jaxmma._src.ops import served_gate

KERNELS = {"fp8_128x128": "sm90_fp8", "mxfp4": "sm90_mx_fold"}


def mlp(x, weights):
    return jaxmma.mlp(x, *weights, residual=x, recipe="fp8")


def moe(x, weights, ids):
    return jaxmma.moe(x, *weights, ids, jnp.full(ids.shape, 0.5), recipe="fp8")


def abstract_mlp(format, tokens, hidden=8192):
    shapes = (2048, hidden), (2048, hidden), (hidden, 2048)
    return abstract((2, tokens // 2, 2048)), tuple(abstract(shape, format) for shape in shapes)


@pytest.mark.gpu
@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("format", "depth"), [("fp8_128x128", 0), ("mxfp4", 0), ("mxfp4", 30)], ids=str
)
def test_it_rounds_as_the_quantizer_does(format, depth):
    """With a depth, the weights do not fold exactly, and the streaming kernel takes over."""
    kernel, shapes = KERNELS[format], [(256, 336), (256, 336), (336, 256)]
    machine.require_kernel(kernel)
    x = families.gaussian((301, 256)).astype(jnp.bfloat16)
    x[3], x[4], x[5, 7] = 0, x[4] * 2.0**-40, np.inf
    weights = [families.gaussian(shape, i + 1) / 16 for i, shape in enumerate(shapes)]
    weights[1][:32] *= 2.0**-depth
    weights = [jaxmma.quantize(w, format, axis=0) for w in weights]
    with pin_kernel(kernel, (256, 1)):
        fused = jax.jit(mlp).lower(x, weights)
        expected = mlp(jnp.asarray(x), weights)  # Outside a trace, each product runs by itself.
    assert f"{kernel}_hidden" in machine.handlers(fused)
    assert np.isfinite(np.float32(expected)).sum() == 300 * 256
    np.testing.assert_array_equal(np.float32(fused.compile()(x, weights)), np.float32(expected))


@pytest.mark.gpu
@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("format", "depth"), [("fp8_128x128", 0), ("mxfp4", 0), ("mxfp4", 30)], ids=str
)
def test_experts_round_as_the_quantizer_does(format, depth, monkeypatch):
    """One expert is idle, and some choices name none."""
    kernel, shapes = KERNELS[format], [(4, 256, 336), (4, 256, 336), (4, 336, 256)]
    machine.require_kernel(kernel)
    x = families.gaussian((301, 256)).astype(jnp.bfloat16)
    weights = [families.gaussian(shape, i + 1) / 16 for i, shape in enumerate(shapes)]
    weights[1][3, :32] *= 2.0**-depth
    weights = [jaxmma.quantize(w, format, axis=1) for w in weights]
    ids = np.random.default_rng(0).choice(np.int32([0, 0, 2, 3, 3, 3, -1]), (301, 2))

    def lowered():
        jax.clear_caches()
        with pin_kernel(kernel, (256, 1)):
            return jax.jit(moe).lower(x, weights, ids)

    fused = lowered()
    monkeypatch.setattr(served_gate, "_MOST_STREAMED", len(x))
    apart = lowered()
    jax.clear_caches()
    assert [f"{kernel}_hidden" in machine.handlers(each) for each in (fused, apart)] == [1, 0]
    found, expected = (np.float32(each.compile()(x, weights, ids)) for each in (fused, apart))
    assert np.isfinite(expected).all() and expected.any()
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("format", KERNELS)
def test_down_contracts_all_of_a_hidden_layer_that_ends_within_a_block(pretend_gpu, format):
    pretend_gpu()
    program = machine.lower_for_cuda(mlp, *abstract_mlp(format, 4096, hidden=8272))
    *_, gate, down = (line for line in program.as_text().splitlines() if "@jaxmma_sm90" in line)
    assert f"{KERNELS[format]}_hidden" in gate
    assert re.findall(r"\bk = dense<(\d+)>", down) == ["8272"]


@pytest.mark.parametrize(
    ("tokens", "hidden", "differentiated"),
    [(160, 8192, False), (4096, 8200, False), (4096, 8192, True)],
)
def test_the_gate_runs_once_where_it_cannot_quantize(pretend_gpu, tokens, hidden, differentiated):
    pretend_gpu()

    def with_gradient(x, weights):
        y, pull_back = jax.vjp(functools.partial(mlp, weights=weights), x)
        return y, pull_back(y)

    arguments = abstract_mlp("fp8_128x128", tokens, hidden)
    program = machine.lower_for_cuda(with_gradient if differentiated else mlp, *arguments)
    assert not any(
        name.endswith("_hidden") and "sm90" in name for name in machine.handlers(program)
    )


@pytest.mark.parametrize("mapped", [False, True])
def test_experts_share_one_gate_among_a_stack_of_downs(pretend_gpu, mapped):
    pretend_gpu()
    gate, down = abstract((8, 2048, 4096), "mxfp4", 1), abstract((3, 8, 4096, 2048), "mxfp4", 2)

    def layer(x, gate, downs, ids):
        def own(down):
            return moe(x, (gate, gate, down), ids)

        return jax.vmap(own)(downs) if mapped else own(downs[0])

    ids = jax.ShapeDtypeStruct((4096, 2), jnp.int32)
    program = machine.lower_for_cuda(layer, abstract((4096, 2048)), gate, down, ids)
    assert ("sm90_mx_fold_hidden" in machine.handlers(program)) != mapped
