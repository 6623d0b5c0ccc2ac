"""Beside stored weights, a kernel may quantize the activations itself."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import families
import jaxmma
import machine
import stand_ins
from jaxmma import Recipe
from jaxmma._src.core.formats import Format
from jaxmma._src.core.groups import Groups
from jaxmma._src.core.operand import Operand
from jaxmma._src.core.product import Pending, Product, QuantizeSpec, Side, Tolerance
from jaxmma._src.primitives import joining

X = families.gaussian((3, 5, 72))
W = families.gaussian((72, 8), 1)


def stored(side):
    return jaxmma.quantize(W, "mxfp4", 0) if side == 0 else jaxmma.quantize(W.T, "mxfp4")


def layer(format, side=0, function=jaxmma.scaled_dot):
    """A function of the activations, which are on this side."""
    recipe = Recipe(format, None, None, weight_side=("rhs", "lhs")[side])
    q, multiply = stored(side), functools.partial(function, recipe=recipe)
    return lambda x: multiply(q, x.mT) if side else multiply(x, q)


def with_and_without_fusion(function, x):
    """Checks that no bit changes, and returns the products that the fusing kernel saw."""
    with stand_ins.quantizing_kernel(fuses=False):
        expected = jax.jit(function)(x)
    with stand_ins.quantizing_kernel() as seen:
        jax.tree.map(np.testing.assert_array_equal, jax.jit(function)(x), expected)
    return seen


@pytest.mark.parametrize(("format", "side"), [("mxfp8", 0), ("nvfp4", 1), ("fp8_row", 1)])
def test_lowering_and_explain_offer_the_same_plain_array(format, side):
    (product,) = with_and_without_fusion(layer(format, side), X[0])
    pending = product.pending
    assert (pending.side, pending.values.shape) == (side, (1, 5, 72))
    assert (pending.spec.format.name, pending.spec.axis) == (format, -1)
    with stand_ins.quantizing_kernel() as seen:
        layer(format, side, jaxmma.explain)(X[0])
    assert seen == [product]


@pytest.mark.parametrize(("fuses", "handlers"), [(True, []), (False, ["quantize"])])
def test_the_unread_quantization_is_not_lowered(pretend_gpu, fuses, handlers):
    function = layer("mxfp8")
    pretend_gpu()
    with stand_ins.quantizing_kernel(fuses):
        assert machine.handlers(machine.lower_for_cuda(function, X)) == handlers


@pytest.mark.parametrize(("format", "offered"), [("mxfp8", True), ("nvfp4", False)])
def test_mapped_matrices_are_offered_only_if_they_share_no_scale(format, offered):
    (product,) = with_and_without_fusion(jax.vmap(layer(format)), X)
    assert (product.pending is not None) == offered


def test_the_forward_product_of_a_gradient_is_offered_too():
    function = layer("mxfp8")
    seen = with_and_without_fusion(jax.value_and_grad(lambda x: function(x).sum()), X[0])
    assert [product.pending is not None for product in seen] == [True, False]


def test_two_plain_operands_are_quantized_first():
    (product,) = with_and_without_fusion(lambda x: jaxmma.scaled_dot(x, W, recipe="mxfp8"), X[0])
    assert product.pending is None


def test_the_plain_rows_follow_their_codes_to_the_experts_of_one_device():
    x, spec = jnp.asarray(X.reshape(1, 15, 72)), QuantizeSpec(Format.named("mxfp8"), -1)
    experts = Operand.stored(jaxmma.quantize(families.gaussian((2, 8, 72)), "mxfp4"))
    groups = Groups(jnp.int32([4, 0, 6, 3]), 15)

    def quantized(x):
        return Operand.stored(jaxmma.quantize(x, "mxfp8"))

    rest = Tolerance.LOOSE, x.dtype, groups, Pending(Side.LHS, x, spec)
    own, _ = joining.join_groups(Product(quantized(x), experts, *rest), first=2, count=2)
    np.testing.assert_array_equal(own.pending.values[0, :9], x[0, 4:13])
    jax.tree.map(np.testing.assert_array_equal, quantized(own.pending.values), own.lhs)
