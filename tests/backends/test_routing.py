"""The kernels that sort a mixture's choices, and copy or quantize its rows, give XLA's bits."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import families
import machine
from ffi_calls import Call, check_corruptions
from jaxmma._src.backends.cuda import routing as kernels
from jaxmma._src.backends.target import default_target
from jaxmma._src.core.formats import Format
from jaxmma._src.core.groups import Groups
from jaxmma._src.core.operand import Sharing
from jaxmma._src.core.product import QuantizeSpec
from jaxmma._src.core.routing import Routing
from jaxmma._src.mesh.layout import UNKNOWN
from jaxmma._src.primitives.gather import Copies
from jaxmma._src.primitives.quantize_hidden import bind_quantize_hidden
from machine import compiled, memcheck
from mixtures import Layer, assert_same, routings, with_gradients


@pytest.fixture
def native():
    if not kernels.available(default_target()):
        pytest.skip("the routing kernels run only on the GPUs that they were tested on")


def sorted_on_host(ids, experts):
    keys = np.minimum(ids.view(np.uint32), experts).ravel()
    choices = np.int32(np.argsort(keys, stable=True))
    places = np.int32(np.argsort(choices)).reshape(ids.shape)
    return Routing(choices, places), np.int32(np.bincount(keys, minlength=experts)[:experts])


def assert_same_bits(got, expected, label):
    for own, other in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        bits = f"u{own.dtype.itemsize}"
        np.testing.assert_array_equal(
            np.asarray(own).view(bits), np.asarray(other).view(bits), label
        )


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "experts", "top_k"),
    [(1, 3, 1), memcheck(683, 5, 3), memcheck(4099, 1024, 4), (30_011, 129, 7)],
)
def test_sorting(native, tokens, experts, top_k):
    sort = jax.jit(functools.partial(kernels.sort_choices, experts=experts))
    for name, ids in routings(tokens, experts, top_k).items():
        assert_same_bits(sort(ids.view(np.uint32)), sorted_on_host(ids, experts), name)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "columns", "dtype", "weighted"),
    [
        memcheck(1, 16, "uint8", False),
        (131, 132, "float32", False),
        memcheck(131, 328, "bfloat16", True),
        (2**14 + 3, 648, "bfloat16", True),
    ],
)
def test_copies(native, tokens, columns, dtype, weighted):
    x = (families.gaussian((tokens, columns), 0) * 30).astype(jnp.dtype(dtype))
    weights = np.float32(families.gaussian((tokens, 3), 1)) if weighted else None
    routing, _ = sorted_on_host(routings(tokens, 5, 3)["random"], 5)
    expected = x[routing.choices // 3]
    if weighted:
        expected = (np.float32(expected) * weights.ravel()[routing.choices, None]).astype(x.dtype)
    assert_same_bits(jax.jit(kernels.copy_tokens)(x, routing, weights), expected, dtype)


def quantized(specs, native, x, routing, weights, sizes):
    copies = Copies(x, routing, weights, native)
    return bind_quantize_hidden(copies, specs, None, UNKNOWN, Groups(sizes, copies.shape[1]))


def along(rows=None, columns=None, sharing=Sharing.NONE):
    names = {-1: rows, -2: columns}
    return [QuantizeSpec(Format.named(f), axis, sharing=sharing) for axis, f in names.items() if f]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("specs", "tokens", "columns", "weighted"),
    [
        memcheck(along("fp8_1x128", "fp8_1x128"), 131, 328, True),
        (along(columns="fp8_128x128"), 2**14 + 3, 648, False),
        memcheck(along("mxfp8", "mxfp8", Sharing.RUNS), 131, 72, True),
        (along(columns="mxfp8", sharing=Sharing.TILES), 300, 256, False),
    ],
)
def test_quantized_copies(native, specs, tokens, columns, weighted):
    x = families.gaussian((tokens, columns), 0).astype(jnp.bfloat16)
    x[1, 3], x[2], x[5, 9] = np.inf, 0, 1e-30
    weights = np.float32(families.gaussian((tokens, 3), 1)) if weighted else None
    cases = {name: sorted_on_host(ids, 5) for name, ids in routings(tokens, 5, 3).items()}
    example = x, cases["random"][0], weights, cases["random"][1]
    fused = compiled(["quantize_copies"], functools.partial(quantized, specs, True), *example)
    apart = compiled(["quantize_groups"], functools.partial(quantized, specs, False), *example)
    for name, (routing, sizes) in cases.items():
        (got,), (expected,) = (run(x, routing, weights, sizes) for run in (fused, apart))
        assert_same_bits(got[-2], expected[-2], name)
        if -1 in got:  # Neither writes the rows of no group.
            in_groups = functools.partial(
                jax.lax.slice_in_dim, start_index=0, limit_index=sizes.sum(), axis=1
            )
            assert_same_bits(*jax.tree.map(in_groups, (got[-1], expected[-1])), name)


@pytest.mark.gpu
def test_the_handlers_check_their_buffers(native):
    ids = routings(40, 4, 3)["random"]
    (routing, sizes), x = sorted_on_host(ids, 4), np.ones((40, 256), jnp.bfloat16)
    sort = functools.partial(kernels.sort_choices, experts=4)
    quantize = functools.partial(quantized, along("mxfp8", "mxfp8"), True)
    check_corruptions(Call.recorded(sort, np.uint32(ids)))
    check_corruptions(Call.recorded(kernels.copy_tokens, x, routing, np.float32(ids)))
    check_corruptions(Call.recorded(quantize, x, routing, np.float32(ids), sizes))


def step(layer, ids, **options):
    return with_gradients(functools.partial(Layer.moe, **options), layer, ids)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("recipe", "handler"),
    [(None, "copy_tokens"), ("fp8_fast", "quantize_copies"), ("mxfp8", "quantize_copies")],
)
def test_a_layer_is_the_same_without_them(native, recipe, handler):
    layer, named = Layer.drawn(4100, 8, 4, dtype="bfloat16"), routings(4100, 8, 4)

    def lowered():
        jax.clear_caches()
        return jax.jit(functools.partial(step, recipe=recipe)).lower(layer, named["random"])

    with mock.patch.object(kernels, "available", return_value=False):
        without = lowered()
    own = lowered()
    assert {handler, "sort_choices"} <= set(machine.handlers(own)) - set(machine.handlers(without))
    own, without = own.compile(), without.compile()
    for name, ids in named.items():
        assert_same(own(layer, ids), without(layer, ids), 1e-6, name)


@pytest.mark.parametrize(
    ("gpu", "chosen", "runs"),
    [("H100", None, True), ("H100", "xla", False), ("A100", None, False)],
)
def test_where_they_run(pretend_gpu, gpu, chosen, runs):
    pretend_gpu(gpu)
    layer, ids = Layer.drawn(4100, 8, 4, dtype="bfloat16"), routings(4100, 8, 4)["random"]
    train = functools.partial(step, recipe="fp8", implementation=chosen)
    routing = {"sort_choices", "copy_tokens", "quantize_copies"}
    called = routing & set(machine.handlers(machine.lower_for_cuda(train, layer, ids)))
    assert called == (routing if runs else set())
