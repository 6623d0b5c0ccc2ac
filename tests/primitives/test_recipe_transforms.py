"""Recipes under vmap, scan and checkpoint, and what they save for the backward pass."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import jaxmma
import layers
import machine
import stand_ins
from abstract import bfloat16
from jaxmma import Recipe, scaled_dot
from jaxmma.diagnostics import count_rescues
from layers import check, pulled_back
from problems import assert_close

MXFP8 = Recipe.named("mxfp8")
layer = functools.partial(scaled_dot, recipe=MXFP8)


def test_mapped_tokens_join_one_layer():
    operands = layers.operands((40, 24, 32))
    mapped = jax.jit(functools.partial(pulled_back, jax.vmap(layer, (0, None))))
    check(mapped(*operands), layers.products(*operands, MXFP8))


def test_gradients_of_each_example():
    x, w, dy = layers.operands((3, 5, 24, 32))
    mapped = jax.jit(jax.vmap(functools.partial(pulled_back, layer), (0, None, 0)))
    check(mapped(x, w[0], dy), layers.products(x, w[0], dy, MXFP8))


@pytest.mark.parametrize("axes", [(0, None), (None, 0), (0, 0)], ids=str)
def test_mapped_matrices_share_no_scale(axes):
    recipe = Recipe("fp8_tensor", "fp8_128x128", None)
    x, w, dy = layers.operands((3, 5, 24, 32))
    x[1], w[2] = 1000 * x[1], 1000 * w[2]
    x, w = (a[0] if axis is None else a for a, axis in zip((x, w), axes, strict=True))
    out = jax.jit(jax.vmap(functools.partial(scaled_dot, recipe=recipe), axes))(x, w)
    (expected, bound), _, _ = layers.products(x, w, dy, recipe)
    for got, wanted in zip(np.asarray(out), expected, strict=True):
        assert_close(got, wanted, bound)


@pytest.mark.parametrize("recipe", ["mxfp8", "nvfp4"])
def test_shared_weights_are_never_broadcast(recipe, pretend_gpu):
    pretend_gpu()

    def one(x, w, key):
        return scaled_dot(x, w, recipe=recipe, key=key)

    def step(x, w, dy, keys):
        return pulled_back(lambda x, w: jax.vmap(one, (0, None, 0))(x, w, keys), x, w, dy)

    keys = jax.ShapeDtypeStruct((7, 2), jnp.uint32)
    arguments = bfloat16(7, 64, 512), bfloat16(512, 768), bfloat16(7, 64, 768), keys
    text = machine.lower_for_cuda(step, *arguments).as_text()
    assert "tensor<1x448x768xbf16>" in text
    assert not any(f"7x{shape}x" in text for shape in ("512x768", "768x512", "1x512x768"))


def test_scan_and_checkpoint():
    x, w, dy = layers.operands((2, 7, 24, 32))

    def scanned(x, w):
        body = jax.checkpoint(layer, policy=jaxmma.scaled_dots_saveable)
        return lax.scan(lambda _, pair: (None, body(*pair)), None, (x, w))[1]

    with stand_ins.counting_kernel(), count_rescues() as count:
        results = jax.jit(functools.partial(pulled_back, scanned))(x, w, dy)
    check(results, layers.products(x, w, dy, MXFP8))
    assert count.rescued == 2 * 3


def test_rescues_are_counted_in_all_three_products():
    x, w, dy = layers.operands((32, 64, 96))
    with stand_ins.counting_kernel(), count_rescues() as count:
        jax.jit(functools.partial(pulled_back, layer))(x, w, dy)
    assert (count.tiles, count.rescued) == (dy.size + x.size + w.size, 3)


POLICIES = jax.checkpoint_policies
OFFLOAD_DOTS = POLICIES.offload_dot_with_no_batch_dims("device", "pinned_host")
OFFLOAD_NAMED = POLICIES.save_and_offload_only_these_names(
    names_which_can_be_saved=[],
    names_which_can_be_offloaded=["sine"],
    offload_src="device",
    offload_dst="pinned_host",
)


@pytest.mark.parametrize(
    ("policy", "products", "offloaded"),
    [
        (None, 4, 0),
        (POLICIES.dots_saveable, 4, 0),
        (OFFLOAD_DOTS, 4, 0),
        (jaxmma.scaled_dots_saveable, 3, 0),
        (jaxmma.scaled_dots_saveable(POLICIES.nothing_saveable), 3, 0),
        (jaxmma.scaled_dots_saveable(OFFLOAD_DOTS), 3, 1),
        (jaxmma.scaled_dots_saveable(OFFLOAD_NAMED), 3, 1),
    ],
)
def test_what_a_policy_keeps(policy, products, offloaded, pretend_gpu):
    pretend_gpu()

    def block(x, w):
        return jnp.sin(checkpoint_name(jnp.sin(layer(x, w)), "sine"))

    x, block = bfloat16(1024, 1024), jax.checkpoint(block, policy=policy)
    text = str(jax.jit(functools.partial(pulled_back, block)).trace(x, x, x).jaxpr)
    assert text.count("jaxmma_scaled_dot[") == products
    assert text.count("device_put[") == 2 * offloaded


def test_only_a_policy_combines():
    with pytest.raises(TypeError, match=r"one jax\.checkpoint policy"):
        jaxmma.scaled_dots_saveable("dots_saveable")


@pytest.mark.parametrize(
    ("recipe", "share"), [("mxfp8", 0.55), ("fp8", 0.55), ("mxfp6", 0.4), ("nvfp4", 0.3)]
)
@pytest.mark.parametrize("mapped", [False, True])
def test_residuals_are_quantized(recipe, share, mapped):
    function = functools.partial(scaled_dot, recipe=recipe)
    function = jax.vmap(function, (0, None)) if mapped else function
    x, w = bfloat16(2048, 512), bfloat16(512, 256)
    saved = jax.tree.leaves(jax.eval_shape(lambda x, w: jax.vjp(function, x, w)[1], x, w))
    size = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in saved)
    assert 0.25 < size / (2 * (x.size + w.size)) <= share


@pytest.mark.parametrize(("side", "ragged"), [(0, False), (1, False), (1, True)])
def test_linear_transpose_gives_the_gradient(side, ragged):
    @functools.partial(jax.jit, static_argnums=0)
    def gradient(transpose, x, w, dy, key):
        def function(own):
            lhs, rhs = (own, w) if side == 0 else (x, own)
            if ragged:
                experts = jnp.stack([rhs, rhs])
                return jaxmma.ragged_scaled_dot(lhs, experts, [9, 12], recipe="nvfp4", key=key)
            return scaled_dot(lhs, rhs, recipe="nvfp4", key=key)

        return transpose(function, (x, w)[side])(dy)

    args = *layers.operands((24, 16, 32)), jax.random.key(0)
    expected = gradient(lambda function, own: jax.vjp(function, own)[1], *args)
    np.testing.assert_array_equal(gradient(jax.linear_transpose, *args), expected)


def test_linear_transpose_needs_no_key_but_one_fixed_operand():
    x, function = np.ones((32, 32), np.float32), functools.partial(scaled_dot, recipe="mxfp4")
    (gradient,) = jax.jit(jax.linear_transpose(lambda own: function(own, x), x))(x)
    np.testing.assert_array_equal(gradient, 32 * x)
    with pytest.raises(TypeError, match=r"one plain operand at a time.*jax\.vjp"):
        jax.linear_transpose(function, x, x)(x)
