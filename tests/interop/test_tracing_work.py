"""What `autocast` adds to a trace, counted in calls. `benchmarks.tracing` gives the time."""

import collections
import pathlib
import sys

import jax
import jax.numpy as jnp
import pytest

import jaxmma
from benchmarks import tracing
from jaxmma._src.interop import activations
from models import everywhere, normal

SOURCE = str(pathlib.Path(jaxmma.__file__).parent)
LEAVES_IN_A_LAYER = 9


def calls(work):
    """How often it runs each function of jaxmma's, generators aside."""
    counts = collections.Counter()

    def count(frame, event, _):
        code = frame.f_code
        if event == "call" and code.co_filename.startswith(SOURCE) and "<" not in code.co_name:
            counts[code.co_qualname] += 1

    previous = sys.getprofile()
    sys.setprofile(count)
    try:
        work()
    finally:
        sys.setprofile(previous)
    return counts


def added_by_a_layer(stack, use):
    use = tracing.USES[use]

    def with_layers(count):
        args = tracing.arguments(stack, use.format, count)
        return calls(lambda: tracing.trace(stack, use, args, "autocast"))

    with_layers(2)  # It fills the caches.
    return with_layers(3) - with_layers(2)


@pytest.mark.parametrize(("use", "most"), [("recipe", 14), ("stored", 60)])
def test_a_checkpoint_is_rewritten_once_and_its_weights_are_checked_once(use, most):
    added = added_by_a_layer("unrolled, checkpoint", use)
    assert added["Frame.call"] == 1
    assert not added.keys() & {"Frame.run", "stored_shape", "WeightLayout.leaf_shape", "forwarded"}
    assert added.total() <= most * LEAVES_IN_A_LAYER


@pytest.mark.parametrize("use", ["recipe", "stored"])
def test_unrolled_layers_plan_each_product_once_and_share_their_traces(use):
    added = added_by_a_layer("unrolled", use)
    assert added["Frame._plan"] == len(tracing.SIZE.matrices)
    assert not added.keys() & {"linear", "mlp", "scaled_dot"}


def test_only_the_activations_that_are_needed_are_traced():
    activations._of_function.cache_clear()
    cast = everywhere(lambda w, x: jax.nn.silu(x @ w))
    assert calls(lambda: jax.eval_shape(cast, normal(32, 32), normal(6, 32)))["_of_function"] == 1


@pytest.mark.parametrize("recipe", [None, "mxfp8"])
def test_a_second_call_traces_nothing(recipe):
    def model(params, x):
        return jax.checkpoint(jnp.matmul)(x, params["w"])

    def arguments(seed):
        params, x = {"w": normal(32, 32, seed=seed)}, normal(6, 32, seed=seed)
        if recipe is None:
            params = jaxmma.quantize_weights(model, params, x, format="mxfp4", filter="")
        return params, x

    cast, first, second = everywhere(model, recipe), arguments(0), arguments(1)
    cast(*first)
    with jax.no_tracing(True):
        cast(*second)
    assert "run" not in calls(
        lambda: jax.jit(jax.grad(lambda x: cast(first[0], x).sum())).trace(first[1])
    )


def test_leaves_that_are_alike_but_for_a_dtype_are_each_checked():
    q = jaxmma.quantize(normal(32, 32), "mxfp4", 0)
    spoiled = jax.tree.map(lambda x: x.astype(jnp.int8), q)
    with pytest.raises(TypeError, match="Leave QuantizedArrays out when casting"):
        jaxmma.autocast(lambda ws, x: x @ ws[0] @ ws[1])([q, spoiled], normal(6, 32))
