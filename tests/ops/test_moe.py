"""`moe` against a dense layer in float64, and under a recipe against `ragged_scaled_dot`.

Each compilation takes seconds, so the tests share out the features, and a top-k of 1 to 8.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmma
import weights
from jaxmma._src.core.routing import Routing, group_sizes
from mixtures import (
    H,
    Layer,
    N,
    assert_same,
    clamped_gate,
    in_float64,
    jit,
    routings,
    with_gradients,
)
from problems import HIGHEST, LOOSE

# A gradient is up to four products deep.
EXACT, ROUNDED = 4 * HIGHEST, 4 * LOOSE
T, G, TOP_K = 12, 5, 3
LAYER, IDS = Layer.drawn(T, G, TOP_K, biased=True), routings(T, G, TOP_K)


@pytest.fixture
def highest():
    with jax.default_matmul_precision("highest"):
        yield


@functools.cache
def compiled(transform, activation):
    own, dense = (
        functools.partial(transform, functools.partial(f, activation=activation))
        for f in (Layer.moe, Layer.dense)
    )
    return jit(own), in_float64(dense)


def check(layer, bound=EXACT, activation="silu", transform=with_gradients):
    own, dense = compiled(transform, activation)
    for name, ids in routings(len(layer.x), len(layer.up), layer.weights.shape[1]).items():
        assert_same(own(layer, ids), dense(layer, ids), bound, name)


@pytest.mark.native
@pytest.mark.parametrize(
    ("tokens", "count", "top_k", "activation"),
    [(1, 32, 4, clamped_gate), (420, G, 5, "silu"), (9, 512, 8, "gelu")],
)
def test_values_and_gradients(highest, tokens, count, top_k, activation):
    gated = count < 512
    check(Layer.drawn(tokens, count, top_k, gated, biased=True), EXACT, activation)


@pytest.mark.native
def test_nan_stays_with_its_token_and_its_experts(highest):
    layer = Layer.drawn(420, G, 5, biased=True)
    ids = np.int32([[0, 1, 9, 9, 9], [-1] * 5, *[[2, 3, 2, 3, 2]] * 418])
    layer.x[:2], layer.weights[:2, 2] = np.nan, np.inf
    for idle in (layer.gate, layer.up, layer.down, *layer.biases):
        idle[4] = np.nan
    out, gradients = jax.device_get(compiled(with_gradients, "silu")[0](layer, ids))
    for rows in (out, gradients.x, gradients.weights):
        assert np.isnan(rows[0, 0]) and not rows[1].any() and np.isfinite(rows[2:]).all()
    for experts in (*gradients[1:4], *gradients.biases):
        assert np.isfinite(experts[2:]).all() and not experts[4].any()


@pytest.mark.gpu
@pytest.mark.memcheck
def test_bfloat16():
    check(Layer.drawn(70, 8, 2, dtype="bfloat16"), ROUNDED)


def test_float64_and_64_bit_ids():
    layer = Layer.drawn(T, G, TOP_K, dtype="float64")
    ids = np.where(IDS["random"] == 1, 2**32, np.int64(IDS["random"]))
    own, dense = (
        in_float64(functools.partial(f, activation=None)) for f in (Layer.moe, Layer.dense)
    )
    assert_same(own(layer, ids), dense(layer, ids), 1e-13)


@pytest.mark.parametrize(("shape", "count"), [((2, 4), 3), ((700, 3), 255), ((2**14 + 1, 4), 256)])
def test_the_order_is_stable_and_has_its_inverse(shape, count):
    keys = np.uint32(np.random.default_rng(0).integers(count + 1, size=shape))
    keys[keys == count] = 2**16
    routing, sizes = jit(lambda k: (Routing.sorting(k, count - 1), group_sizes(k, count)))(keys)
    np.testing.assert_array_equal(routing.choices, np.argsort(keys.ravel(), stable=True))
    np.testing.assert_array_equal(routing.places.ravel(), np.argsort(np.asarray(routing.choices)))
    np.testing.assert_array_equal(sizes, np.bincount(keys.ravel(), minlength=count)[:count])


def test_shares_of_the_experts_add_up(highest):
    ids = IDS["random"] % 4

    @jit
    def share(first):
        held = functools.partial(jax.lax.dynamic_slice_in_dim, start_index=first, slice_size=2)
        gate, up, down, biases = jax.tree.map(held, (*LAYER[1:4], LAYER.biases))
        layer = LAYER._replace(gate=gate, up=up, down=down, biases=biases)
        return layer.moe(np.uint8(ids + 250), group_offset=250 + first)

    assert_same(share(0) + share(2), in_float64(Layer.dense)(LAYER, ids), EXACT)


def _rotated(w):
    return weights.weight(jnp.asarray(w), (1,), (0,), hadamard=32)


def _mxfp4(w):
    return jaxmma.quantize(w, "mxfp4", 1)


def _nvfp4(w):
    return jaxmma.quantize(w, "nvfp4", 1)


@pytest.mark.native
@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("tokens", "stores"),
    [
        pytest.param(20, (_rotated, np.asarray, _nvfp4), id="mixed"),
        pytest.param(1, (_mxfp4,) * 3, id="one token", marks=pytest.mark.gpu),
        pytest.param(70, (_rotated,) * 3, id="rotated", marks=pytest.mark.gpu),
    ],
)
def test_stored_experts(tokens, stores):
    layer = Layer.drawn(tokens, G, 7)
    stored = [store(w) for store, w in zip(stores, layer[1:4], strict=True)]
    decoded = [w if isinstance(w, np.ndarray) else jaxmma.dequantize(w) for w in stored]

    def run(function, moving, experts, ids):
        def apply(moving):
            return function(Layer(moving[0], *experts, moving[1], None), ids)

        # With any other cotangent, a lone token's sum for its routing weight may cancel.
        out, pull_back = jax.vjp(apply, moving)
        return out, *pull_back(out)

    own, dense = jit(functools.partial(run, Layer.moe)), functools.partial(run, Layer.dense)
    moving, dense = (layer.x, layer.weights), in_float64(dense)
    for name, ids in routings(tokens, G, 7).items():
        assert_same(own(moving, stored, ids), dense(moving, decoded, ids), ROUNDED, name)


def test_quantized_tokens_and_a_weight_with_other_axes(highest):
    x, up = jaxmma.quantize(LAYER.x, "mxfp8"), weights.weight(jnp.asarray(LAYER.up), (1,))
    with pytest.warns(jaxmma.SlowPathWarning, match="moe decodes it first"):
        out = jit(Layer.moe)(LAYER._replace(x=x, up=up), IDS["random"])
    decoded = LAYER._replace(x=jaxmma.dequantize(x), up=jaxmma.dequantize(up))
    assert_same(out, in_float64(Layer.dense)(decoded, IDS["random"]), EXACT)


def written_out(layer, ids, **options):
    """Copies each token top-k times, and lets each product quantize its own operands."""
    order, count = jnp.argsort(ids.ravel()), layer.up.shape[0]
    token, sizes = order // ids.shape[1], jnp.bincount(ids.ravel(), length=count)
    dot = functools.partial(jaxmma.ragged_scaled_dot, group_sizes=sizes, **options)
    rows = layer.x[token]
    halves = [dot(rows, w) for w in layer[1:3] if w is not None]
    out = dot(functools.reduce(jnp.multiply, halves[1:], jax.nn.relu(halves[0])), layer.down)
    return jax.ops.segment_sum(out * layer.weights.ravel()[order, None], token, len(ids))


@pytest.mark.parametrize(
    ("recipe", "tokens", "count", "gated"), [("fp8_fast", 70, 3, True), ("mxfp8", 2, 12, False)]
)
def test_a_recipe_rounds_as_the_products_do(on_cpu, recipe, tokens, count, gated):
    layer, ids = Layer.drawn(tokens, count, 2, gated), routings(tokens, count, 2)["random"]
    options = {"recipe": recipe}
    own, plain = (
        jit(functools.partial(with_gradients, functools.partial(f, **options)))(layer, ids)
        for f in (functools.partial(Layer.moe, activation="relu"), written_out)
    )
    assert_same(own, plain, EXACT)


def _forward_mode(f, layer):
    return jax.jvp(f, (layer,), (layer,))


def _of_the_weights_alone(f, layer):
    return with_gradients(lambda weights: f(layer._replace(weights=weights)), layer.weights)


def _of_a_mapped_checkpoint(f, layer):
    def mapped(layer):
        one = jax.checkpoint(lambda weights: f(layer._replace(weights=weights)))
        return jax.vmap(one)(layer.weights[None])

    return with_gradients(mapped, layer)


@pytest.mark.parametrize(
    "transform", [_forward_mode, _of_the_weights_alone, _of_a_mapped_checkpoint]
)
def test_a_recipe_transforms_as_the_products_do(on_cpu, transform):
    layer, ids = Layer.drawn(20, 3, 2, gated=False), routings(20, 3, 2)["random"]
    own, plain = (
        jit(functools.partial(transform, functools.partial(f, ids=ids, recipe="mxfp8")))(layer)
        for f in (functools.partial(Layer.moe, activation="relu"), written_out)
    )
    assert_same(own, plain, EXACT)


@pytest.mark.gpu
@pytest.mark.memcheck
@pytest.mark.parametrize(("recipe", "tokens"), [("fp8_fast", 300), ("mxfp8", 300), ("fp8", 1)])
def test_a_recipe_on_the_gpu(recipe, tokens):
    """Each product of 8-bit operands is about 4% from the exact one."""
    layer = Layer.drawn(tokens, 8, 2, dtype="bfloat16")
    layer = layer._replace(weights=abs(layer.weights))  # Or a repeated choice could cancel itself.
    own = jit(functools.partial(with_gradients, functools.partial(Layer.moe, recipe=recipe)))
    dense = in_float64(functools.partial(with_gradients, Layer.dense))
    for ids in routings(tokens, 8, 2).values():
        results = own(layer, ids)
        jax.tree.map(np.testing.assert_array_equal, results, own(layer, ids))
        for got, exact in zip(*map(jax.tree.leaves, (results, dense(layer, ids))), strict=True):
            bound = 0.15 if exact.size > 2 else 0.5  # A lone token's weights average over nothing.
            assert np.linalg.norm(np.float64(got) - exact) <= bound * np.linalg.norm(exact)


@pytest.mark.usefixtures("highest")
class TestTransformations:
    def test_forward_mode_over_reverse_mode(self):
        def curvature(f, layer, ids):
            def loss(layer):
                return (f(layer, ids) ** 2).sum()

            return jax.jvp(jax.grad(loss), (layer,), (layer,))

        check(Layer.drawn(T, G, 1, gated=False), activation="relu2", transform=curvature)

    def test_the_gradient_of_vmap_over_sequences(self):
        def mapped(f, layer, ids):
            def apply(layer):
                def one(x, weights, ids):
                    return f(layer._replace(x=x, weights=weights), ids)

                stacks = (each.reshape(3, 4, -1) for each in (layer.x, layer.weights, ids))
                return jax.vmap(one)(*stacks)

            return with_gradients(apply, layer)

        check(Layer.drawn(T, G, 3, gated=False, biased=True), transform=mapped)

    def test_vmap_over_experts_of_the_gradient_of_the_routing(self):
        def mapped(f, layer, ids):
            def total(weights, up):
                return f(layer._replace(weights=weights, up=up), ids).sum()

            ups = jnp.stack([layer.up, -layer.up], 1)
            return jax.vmap(jax.grad(total), (None, 1))(layer.weights, ups)

        check(Layer.drawn(T, G, 3, gated=False), activation="relu", transform=mapped)

    def test_a_scan_of_checkpoints_and_an_activation_with_a_parameter(self):
        def scanned(f, layer, ids):
            def step(x, slope):
                out = f(layer._replace(x=x), ids, activation=lambda up: jnp.tanh(slope * up))
                return x.at[:, :N].add(out), None

            saving = jax.checkpoint(step, policy=jaxmma.scaled_dots_saveable)
            start = layer.x, layer.weights[0]
            return with_gradients(lambda args: jax.lax.scan(saving, *args)[0], start)

        check(Layer.drawn(T, G, 2, gated=False), transform=scanned)

    def test_export_for_any_number_of_tokens(self):
        def run(f, layer, ids):
            def loss(x, biases):
                return (f(layer._replace(x=x, biases=biases), ids) ** 2).sum()

            return jax.value_and_grad(loss, (0, 1))(layer.x, layer.biases)

        layer, ids = Layer.drawn(T, G, 6, False, biased=True), routings(T, G, 6)["out of range"]
        (tokens,) = jax.export.symbolic_shape("t")
        x, weights, abstract = (
            jax.ShapeDtypeStruct((tokens, each.shape[1]), each.dtype)
            for each in (layer.x, layer.weights, ids)
        )
        export = jax.export.export(jax.jit(functools.partial(run, Layer.moe)))
        exported = export(layer._replace(x=x, weights=weights), abstract)
        expected = in_float64(functools.partial(run, Layer.dense))(layer, ids)
        assert_same(jit(exported.call)(layer, ids), expected, EXACT)


@pytest.mark.native
def test_new_routing_compiles_nothing_and_waits_for_nothing(caplog):
    layer, (first, *others) = jax.device_put(
        (Layer.drawn(T, G, TOP_K, gated=False), list(IDS.values()))
    )
    offset = jnp.int32(1)
    with jax.transfer_guard("disallow"), jax.log_compiles():
        layer.moe(first, group_offset=offset, recipe="mxfp8")
        assert "Compiling" in caplog.text
        caplog.clear()
        for ids in others:
            layer.moe(ids, group_offset=offset, recipe="mxfp8")
        assert not caplog.text


@pytest.mark.parametrize("tokens", [1, 700])
def test_strict_promotion(tokens):
    layer = Layer.drawn(tokens, G, TOP_K, gated=False, biased=True, dtype="bfloat16")
    step = functools.partial(with_gradients, functools.partial(Layer.moe, group_offset=1))
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        lowered = jax.jit(step).lower(layer, routings(tokens, G, TOP_K)["random"])
    assert {x.dtype.name for x in jax.tree.leaves(lowered.out_info)} == {"bfloat16"}


@pytest.mark.parametrize(("tokens", "count", "top_k"), [(0, 3, 2), (4, 0, 2), (4, 3, 0)])
def test_empty_layers(tokens, count, top_k):
    layer = Layer.drawn(tokens, count, top_k, biased=True, dtype="bfloat16")
    out = layer.moe(np.zeros((tokens, top_k), np.int32))
    assert (out.shape, out.dtype) == ((tokens, N), jnp.bfloat16) and not out.any()


@pytest.mark.parametrize(
    ("changes", "dtype"),
    [
        ({}, "bfloat16"),
        ({"weights": LAYER.weights}, "bfloat16"),
        ({"up": _mxfp4(LAYER.up), "gate": None}, "bfloat16"),
        ({"gate": LAYER.gate}, "float32"),
        ({"biases": (None, None, LAYER.biases[2])}, "float32"),
    ],
)
def test_the_dtype_is_that_of_mlp(changes, dtype):
    layer = Layer.drawn(T, G, TOP_K, dtype="bfloat16")._replace(**changes)
    assert jax.eval_shape(Layer.moe, layer, IDS["random"]).dtype == dtype


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": LAYER.x[None]}, ValueError, r"x has shape \(1, 12, 64\).*\[T, K\] and \[G, K, N\]"),
        ({"up": LAYER.up[0]}, ValueError, r"up \(64, 32\); expected \[T, K\]"),
        ({"gate": LAYER.gate[1:]}, ValueError, "gate has shape .* expected them to be equal"),
        ({"down": LAYER.down[1:]}, ValueError, r"expected \[G, K, H\] and \[G, H, N\]"),
        ({"down": LAYER.down.mT}, ValueError, r"the hidden layer has shape .* down \(5, 40, 32\)"),
        ({"down": None}, TypeError, "down must be an array"),
        ({"biases": (None, np.ones(H), None)}, ValueError, r"biases\[1\] .* expected \(5, 32\)"),
        ({"expert_ids": LAYER.weights}, TypeError, "expert_ids has dtype float32"),
        ({"expert_ids": [[0]]}, TypeError, "expert_ids must be an array"),
        ({"expert_ids": IDS["random"][:, 0]}, ValueError, r"expected \[12, top_k\]"),
        ({"expert_weights": LAYER.weights[:, :1]}, ValueError, r"expert_weights \(12, 1\)"),
        ({"expert_weights": IDS["random"]}, TypeError, "expert_weights must be a floating"),
        ({"group_offset": 1.0}, TypeError, "group_offset has dtype float"),
        ({"group_offset": np.arange(2)}, ValueError, "expected one integer"),
        ({"activation": "swish"}, ValueError, "unknown activation 'swish'"),
        ({"activation": lambda g, u: g[1:]}, ValueError, "expected the same rows"),
        ({"activation": lambda g, u: (g, u)}, TypeError, "the result of activation must be"),
        ({"recipe": "fp7"}, ValueError, "unknown recipe 'fp7'"),
        ({"key": jax.random.key(0)}, ValueError, "key is for a recipe"),
        ({"out_sharding": "data"}, TypeError, "out_sharding must be"),
        ({"implementation": "cuda"}, ValueError, "implementation must be"),
    ],
)
def test_bad_input(changes, error, message):
    given = dict(zip(("x", "gate", "up", "down", "expert_weights"), LAYER, strict=False))
    with pytest.raises(error, match=message):
        jaxmma.moe(**given | {"expert_ids": IDS["random"]} | changes)


def test_linear_transpose_in_the_weights_of_the_sum_under_a_recipe():
    layer, ids = Layer.drawn(6, 4, 2), routings(6, 4, 2)["out of range"]

    def moe(weights):
        return layer._replace(weights=weights).moe(ids, recipe="mxfp8")

    @jit
    def gradients(weights):
        out, pull_back = jax.vjp(moe, weights)
        return jax.linear_transpose(moe, weights)(out), pull_back(out)

    (found,), (expected,) = gradients(layer.weights)
    assert np.any(expected)
    np.testing.assert_array_equal(found, expected)
