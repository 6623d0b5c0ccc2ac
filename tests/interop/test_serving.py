"""`quantize_weights`, and quantized leaves under `autocast`."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxmma
from jaxmma._src.core.weight import WeightLayout, assemble_weight
from jaxmma._src.interop import tracing
from jaxmma._src.interop.rewrite import Rewrite
from models import RECIPE, assert_same, decoded, dot, everywhere, normal, notes, primitives

X, IDS, SIZES = normal(6, 64), jnp.array([[3, 0], [39, 3]]), jnp.array([2, 3])


@pytest.fixture(autouse=True)
def exact_sums():
    with jax.default_matmul_precision("highest"):
        yield


def quantized(fn, params, *args, format="mxfp4"):
    return jaxmma.quantize_weights(fn, params, *args, format=format, filter="")


def layers(w, x):
    return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, w)[0]


def nested_layers(w, x):
    return lax.scan(lambda x, w: (layers(w, x), None), x, w.reshape(2, 2, 64, 64))[0]


def handed_back(w, x):
    """Each transform returns the weight, as NNX's do."""
    both = jax.checkpoint(lambda x, w: (x @ w, w))
    x, w = lax.scan(both, x, w)
    twice = jax.checkpoint(lambda s: (layers(s[1], s[0]), s[1]))
    x, w = lax.fori_loop(0, 1, lambda _, s: twice(s), (x, w))
    x, w = lax.fori_loop(0, SIZES[0], lambda _, s: twice(s), (x, w))
    x, w = lax.cond(x[0, 0] < 9, twice, lambda s: s, (x, w))
    return x @ w[0]


# A model, its weight's shape, and the shape of the matrices that it should be stored as.
MODELS = {
    "plain": (lambda w, x: x @ w, (64, 8), (64, 8)),
    "left": (lambda w, x: w @ x.T, (8, 64), (64, 8)),
    "heads": (lambda w, x: jnp.einsum("td,hde->the", x, w), (3, 64, 4), (64, 12)),
    "output heads": (
        lambda w, x: jnp.einsum("teh,hde->td", x.reshape(6, 16, 4), w),
        (4, 5, 16),
        (64, 5),
    ),
    "split heads": (
        lambda w, x: jnp.einsum("the,hed->td", x.reshape(6, 4, 16), w.reshape(4, 16, 5)),
        (64, 5),
        (64, 5),
    ),
    "merged heads": (lambda w, x: x @ w.reshape(64, 12), (64, 3, 4), (64, 12)),
    "batch": (
        lambda w, x: jnp.einsum("etd,dem->tem", x.reshape(2, 3, 64), w),
        (64, 2, 5),
        (2, 64, 5),
    ),
    "scan": (layers, (3, 64, 64), (3, 64, 64)),
    "handed back": (handed_back, (2, 64, 64), (2, 64, 64)),
    "scan of one": (layers, (1, 64, 64), (1, 64, 64)),
    "scan along axis 1": (lambda w, x: layers(w.swapaxes(0, 1), x), (64, 2, 64), (2, 64, 64)),
    "nested scans": (nested_layers, (4, 64, 64), (4, 64, 64)),
    "loop": (lambda w, x: lax.fori_loop(0, 2, lambda i, x: x @ w[i], x), (2, 64, 64), (2, 64, 64)),
    "unstacked": (lambda w, x: [x @ own for own in w], (2, 64, 8), (2, 64, 8)),
    "fused": (lambda w, x: [x @ own for own in jnp.split(w, 3, 1)], (64, 12), (64, 12)),
    "interleaved": (lambda w, x: x @ w.reshape(64, 6, 2)[..., 1], (64, 12), (64, 12)),
    "part of K": (lambda w, x: x[:, :32] @ w[32:], (64, 8), (64, 8)),
    "dynamic columns": (
        lambda w, x: x @ lax.dynamic_slice_in_dim(w, SIZES[1], 4, 1),
        (64, 8),
        (64, 8),
    ),
    "experts": (lambda w, x: lax.ragged_dot(x, w.mT, SIZES), (2, 8, 64), (2, 64, 8)),
    "cast under jit": (
        lambda w, x: jax.checkpoint(jnp.matmul)(x, jax.jit(lambda w: w.T.astype(x.dtype))(w)),
        (8, 64),
        (64, 8),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_products_read_weights_packed(name):
    fn, shape, matrices = MODELS[name]
    w = normal(*shape)
    small = quantized(fn, w, X, format="nvfp4")
    assert (small.shape, small.dtype, small.array.shape) == (shape, w.dtype, matrices)
    assert np.linalg.norm(decoded(small) - w) < 0.12 * np.linalg.norm(w)
    cast = jaxmma.autocast(fn)
    assert_same(cast(small, X), jax.jit(fn)(decoded(small), X))
    assert not {"jaxmma_dequantize", "dot_general"} & {*primitives(cast, small, X)}


def test_rounding_is_that_of_quantize():
    w = normal(3, 64, 64)
    for params in (w, np.asarray(w)):
        got = quantized(layers, params, X, format="nvfp4").array
        jax.tree.map(np.testing.assert_array_equal, got, jaxmma.quantize(w, "nvfp4", -2))
    assert jax.eval_shape(lambda w: quantized(layers, w, X), w).array.shape == w.shape


@pytest.mark.parametrize(
    "lookup",
    [
        lambda w: w[IDS],
        lambda w: w[-IDS],
        lambda w: jnp.take(w, IDS + 1, axis=0),
        lambda w: jnp.take(w.T, IDS, axis=1),
        lambda w: w.at[IDS + 1].get(mode="clip"),
        lambda w: jax.vmap(lambda i: w[i])(IDS[0]),
    ],
)
def test_a_gather_decodes_only_its_rows(lookup):
    def model(w, x):
        return lookup(w), x @ w.T

    small, cast = quantized(model, normal(40, 64), X, format="fp8_128x128"), jaxmma.autocast(model)
    assert_same(cast(small, X), jax.jit(model)(decoded(small), X))
    assert notes(cast, small, X) == ["a gather decodes only its rows", ""]


@pytest.mark.usefixtures("on_cpu")
def test_a_tied_table_is_never_decoded():
    def model(table, tokens):
        return jnp.tanh(table[tokens]) @ table.T

    def largest_floats(fn):
        text = jax.jit(fn).lower(small, IDS).compile().as_text()
        shapes = re.findall(r"\bb?f\d+\[([\d,]+)\]", text)
        return max(math.prod(map(int, shape.split(","))) for shape in shapes)

    table = normal(4096, 128, dtype=jnp.bfloat16)
    small = jaxmma.quantize_weights(model, table, IDS, format="nvfp4")
    assert small.nbytes <= 0.3 * table.nbytes
    with jax.default_matmul_precision("default"):
        assert largest_floats(jaxmma.autocast(model)) <= IDS.size * 4096
        assert largest_floats(lambda w, ids: model(decoded(w), ids)) >= table.size


@pytest.mark.parametrize(
    ("fn", "note"),
    [
        (lambda w, x: x @ (w + 1), "decoded for add"),
        (lambda w, x: x[:, :8] @ w[3:11], "decoded for slice: an index breaks up its blocks"),
        (lambda w, x: w.reshape(6, 64), "decoded for reshape: a reshape mixes its axes"),
        (lambda w, x: w[IDS], "decoded for gather: an index breaks up its blocks"),
        (lambda w, x: lax.map(jnp.sum, w), "decoded for scan: its layers"),
        (
            lambda w, x: x[:, :32] @ w.reshape(2, 32, 6),
            "decoded for dot_general: the product splits",
        ),
        (lambda w, x: w.T, "decoded for the result"),
    ],
)
def test_other_uses_decode_and_show(fn, note):
    q, cast = jaxmma.quantize(normal(64, 6), "mxfp4", 0), jaxmma.autocast(fn)
    assert_same(cast(q, X), jax.jit(fn)(decoded(q), X))
    assert notes(cast, q, X)[0].startswith(note)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float32])
def test_a_bare_array_widens_nothing(dtype):
    def model(w, x):
        return x @ w.T, jnp.einsum("tk,nk->tn", x, w), x + w[:6], x * w[jnp.arange(6)]

    q, x = jaxmma.quantize(normal(8, 64), "mxfp8"), X.astype(dtype)
    results = jaxmma.autocast(model)(q, x)
    assert [result.dtype for result in results] == [dtype] * 4
    np.testing.assert_array_equal(results[0], jaxmma.scaled_dot(x, q.mT))


def test_a_rotated_weight():
    def model(w, x):
        return x @ w.T, w[IDS], x[:, :32] @ w[:, 32:].T, w[:, :16]

    w, layout = normal(40, 64), WeightLayout.of((40, 64), jnp.float32, [1], hadamard=32)
    small = assemble_weight(jaxmma.quantize(layout.rotated(w.T, 0), "nvfp4", 0), layout)
    assert_same(jaxmma.autocast(model)(small, X), jax.jit(model)(decoded(small), X))


def test_qlora():
    def model(mm, frozen, adapter, x):
        return jnp.sum((mm(jnp.tanh(x @ adapter), frozen)) ** 2)

    q, adapter = jaxmma.quantize(normal(64, 8), "nvfp4", 0), normal(64, 64)
    cast = everywhere(lambda *args: model(jnp.matmul, *args))
    by_hand = jax.value_and_grad(lambda a: model(dot, q, a, X))
    assert_same(jax.value_and_grad(cast, 1)(q, adapter, X), jax.jit(by_hand)(adapter))
    assert cast.explain(q, adapter, X).rows[1].formats == f"{RECIPE.activations} x nvfp4"


def test_a_quantized_leaf_outside_the_weights():
    q = quantized(lambda w, x: x @ w, normal(64, 8), X)
    cast = jaxmma.autocast(lambda x, *, head: (x @ head, head))
    out, returned = cast(X, head=q)
    assert_same((out, returned), (X @ decoded(q), q))
    assert cast.explain(X, head=q).rows[-1][::3] == ("head", "float32 x mxfp4")
    for closure in (lambda x: jnp.einsum("tk,kn", x, q), lambda x: x @ q.astype(x.dtype)):
        with pytest.raises((TypeError, AttributeError)) as caught:
            everywhere(closure)(X)
        assert "among its arguments. Pass it" in caught.value.__notes__[0]


def test_formats_by_path_and_the_default_filter():
    def model(p, x):
        return [x @ p[name] for name in ("a", "b", "c", "small")], p["table"][IDS], p["name"]

    params = dict.fromkeys(["a", "b", "c", "table"], normal(128, 128))
    params |= {"small": normal(128, 4), "name": "tiny"}
    formats = {"a": "mxfp8", "b": "nvfp4", "c": None}
    small = jaxmma.quantize_weights(model, params, normal(2, 128), format=formats.__getitem__)
    assert [small[name].array.format.name for name in "ab"] == ["mxfp8", "nvfp4"]
    assert all(small[name] is params[name] for name in ("c", "small", "table", "name"))
    again = jaxmma.quantize_weights(model, small, normal(2, 128), format="mxfp4")
    assert [again[name].array.format.name for name in "abc"] == ["mxfp8", "nvfp4", "mxfp4"]


def test_weights_that_share_an_input_share_a_tensor_scale():
    project = jax.jit(lambda x, w: x.astype(jnp.bfloat16) @ w)

    def layer(x, p):
        h = project(x, p["q"]) * project(x, p["k"])
        return (h @ p["fused"][0] * (h @ p["fused"][1])) @ p["out"], None

    def model(params, x):
        return lax.scan(layer, x, params)[0]

    w = normal(2, 64, 64) * jnp.array([1, 3])[:, None, None]
    params = {"q": w, "k": 5 * w, "fused": jnp.stack([w, 2 * w], 1), "out": 7 * w}
    small = quantized(model, params, X, format="nvfp4")
    own = {name: jaxmma.quantize(w, "nvfp4", -2).tensor_scale for name, w in params.items()}
    wanted = own | {"q": own["k"], "fused": jnp.full((2, 2), own["fused"].max())}
    for name, weight in small.items():
        np.testing.assert_array_equal(weight.array.tensor_scale, wanted[name])


def test_an_observer_learns_each_input_and_its_matrix():
    def observe(seen):
        jax.debug.callback(lambda *values: found.append(values), seen.x, seen.corners)

    def batched(w, x):
        return lax.scan(lambda x, w: (x + 1, x @ w[1:]), x, w)[1]

    found, w, x = [], normal(2, 3, 64, 8), jnp.stack([X, -X])
    rewrite = Rewrite(observe=observe)
    jax.jit(lambda *args: tracing.run(batched, (args, {}), [0], lambda *_: True, rewrite)[0])(w, x)
    jax.effects_barrier()
    assert [corners[:, :2].tolist() for _, corners in found] == [[[0, 1], [0, 2]], [[1, 1], [1, 2]]]
    assert_same([x for x, _ in found], [x, x + 1])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"format": "fp8"}, "format 'fp8'"),
        ({"format": lambda path: "int4"}, "format 'int4'"),
        ({"format": lambda path: None}, "None as its format"),
        ({"filter": "kernel"}, "filter='kernel' selects nothing"),
        ({"fn": lambda w, x: x @ w.reshape(64, 8), "params": normal(512)}, "Leave it out"),
        ({"fn": jax.grad(lambda w, x: jnp.sum(x @ w))}, "Swap the two"),
    ],
)
def test_bad_input(options, words):
    options = {"fn": lambda w, x: x @ w, "params": normal(64, 8), "format": "mxfp4"} | options
    with pytest.raises(ValueError, match=words):
        jaxmma.quantize_weights(
            options.pop("fn"), options.pop("params"), X, **{"filter": ""} | options
        )
