"""Training under `autocast` equals the same model written by hand with the recipe."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxmma
from models import (
    RECIPE,
    assert_same,
    assert_trains_alike,
    dot,
    equations,
    everywhere,
    normal,
    notes,
    primitives,
    with_gradients,
)

X, W, STACK = normal(6, 32), normal(32, 32), normal(2, 32, 32)
POLICIES = jax.checkpoint_policies


def scanned(mm, w, x):
    layer = jax.checkpoint(lambda x, w: (jnp.tanh(mm(x, w)), x.sum()))
    return lax.scan(layer, x, w, reverse=True)


def nested_jit(mm, w, x):
    layer, prepare = jax.jit(mm), jax.jit(lambda w: (w[0].T, w[1]))
    first, second = prepare(w)
    return layer(layer(x, first), second)


def indexed_in_a_loop(mm, w, x):
    return lax.fori_loop(0, 2, lambda i, x: mm(x, w[i]), x)


def branches(mm, w, x):
    x = lax.cond(x[0, 0] > 9, lambda: x, lambda: mm(x, w[0]))
    return lax.platform_dependent(x, tpu=lambda x: x, default=lambda x: mm(x, w[1]))


def viewed(mm, w, x):
    first, second = jnp.split(w.astype(jnp.bfloat16).reshape(64, 32), 2)
    return mm(x, first.astype(x.dtype)[:, ::2]), mm(x, second.astype(x.dtype).T)


@pytest.mark.parametrize("model", [scanned, nested_jit, indexed_in_a_loop, branches, viewed])
def test_transforms(model):
    plain, by_hand = functools.partial(model, jnp.matmul), functools.partial(model, dot)
    assert_trains_alike(everywhere(plain), by_hand, STACK, X)


def test_while_loops():
    def model(mm, w, x):
        def run(limit):
            body = lambda state: (state[0] + 1, mm(state[1], w))  # noqa: E731
            return lax.while_loop(lambda state: state[0] < limit, body, (0, x))[1]

        return run(2), jax.vmap(run)(jnp.arange(3))

    assert_same(everywhere(functools.partial(model, jnp.matmul))(W, X), model(dot, W, X))


def test_head_axes():
    def model(p, x):
        q = jnp.einsum("btd,hde->bthe", x, p["q"])
        scores = jnp.einsum("bthe,bshe->bhts", q, q)
        mixed = jnp.einsum("bhts,bshe->bthe", scores, q)
        return jnp.einsum("hed,bthe->btd", p["out"], mixed)

    def by_hand(p, x):
        q = dot(x, p["q"], (((2,), (1,)), ((), ())))
        scores = jnp.einsum("bthe,bshe->bhts", q, q)
        mixed = jnp.einsum("bhts,bshe->bthe", scores, q)
        return dot(mixed, p["out"], (((2, 3), (0, 1)), ((), ())))

    params = {"q": normal(4, 32, 16), "out": normal(4, 16, 32)}
    assert_trains_alike(everywhere(model), by_hand, params, normal(2, 3, 32))


@pytest.mark.parametrize("weight_side", ["lhs", "rhs"])
def test_a_weight_on_the_left(weight_side):
    cast = everywhere(jnp.matmul, dataclasses.replace(RECIPE, weight_side=weight_side))
    assert_trains_alike(cast, lambda w, x: dot(x.T, w.T).T, normal(8, 32), X.T)


def test_ragged_dot():
    sizes = jnp.array([2, 3])
    cast = everywhere(lambda w, x: lax.ragged_dot(x, w, sizes))
    assert_trains_alike(
        cast, lambda w, x: jaxmma.ragged_scaled_dot(x, w, sizes, recipe=RECIPE), STACK, X
    )
    assert cast.explain(STACK, X).rows[0].kernel


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_custom_rules_are_kept(kind):
    def model(mm):
        if kind == "jvp":
            layer = jax.custom_jvp(mm)
            layer.defjvp(lambda p, t: (layer(*p), 3 * t[0] @ p[1] + 5 * p[0] @ t[1]))
        else:
            layer = jax.custom_vjp(mm)
            layer.defvjp(lambda *p: (mm(*p), p), lambda p, g: (3 * g @ p[1].T, 5 * p[0].T @ g))
        return lambda w, x: layer(x, w)

    assert_trains_alike(everywhere(model(lambda x, w: x @ w)), model(lambda x, w: dot(x, w)), W, X)


def test_a_weight_is_followed_through_a_custom_vjp():
    reversed_gradient = jax.custom_vjp(lambda w: w)
    reversed_gradient.defvjp(lambda w: (w, None), lambda _, g: (-g,))
    cast = everywhere(lambda w, x: x @ reversed_gradient(w))
    assert_trains_alike(cast, lambda w, x: dot(x, reversed_gradient(w)), W, X)


@pytest.mark.parametrize(
    ("policy", "products", "copies"),
    [
        (None, 2, 0),
        (POLICIES.dots_saveable, 1, 0),
        (POLICIES.dots_with_no_batch_dims_saveable, 1, 0),
        (jaxmma.scaled_dots_saveable, 1, 0),
        (POLICIES.offload_dot_with_no_batch_dims("device", "pinned_host"), 1, 2),
    ],
)
def test_checkpoint_policies(policy, products, copies):
    layer = jax.checkpoint(lambda w, x: jnp.sin(x @ w).sum(), policy=policy)
    found = list(equations(jax.make_jaxpr(jax.grad(everywhere(layer)))(normal(32, 8), X)))
    forward = [
        e for e in found if e.primitive.name.endswith("_dot") and e.outvars[0].aval.size == 48
    ]
    assert len(forward) == products
    assert sum(eqn.primitive.name == "device_put" for eqn in found) == copies


def test_under_vmap_and_export():
    cast, xs = everywhere(lambda w, x: x @ w), normal(3, 6, 32)
    assert_same(jax.vmap(cast, (None, 0))(W, xs), dot(xs, W))
    shapes = jax.export.symbolic_args_specs((W, X), ("_, _", "tokens, _"))
    assert_same(jax.export.export(jax.jit(cast))(*shapes).call(W, X), dot(X, W))


@pytest.mark.parametrize("recipe", ["fp8", "mxfp8"])
def test_a_causal_model_stays_causal(recipe):
    """`jnp.einsum` makes the weight the lhs of the second product."""

    def model(p, x):
        h = jnp.einsum("bsm,emh->bseh", x, p["up"])
        h = jax.nn.dot_product_attention(h, h, h, is_causal=True)
        return jnp.einsum("BSEH,EHM->BSEM", h, p["down"])

    params, x = {"up": normal(2, 128, 128), "down": normal(2, 128, 128, seed=1)}, normal(1, 16, 128)
    cast = jaxmma.autocast(model, recipe)
    before, after = (np.asarray(cast(params, own)) for own in (x, x.at[:, 15].multiply(37)))
    assert primitives(cast, params, x).count("jaxmma_recipe_dot") == 2
    np.testing.assert_array_equal(before[:, :15], after[:, :15])
    assert (before[:, 15] != after[:, 15]).any()


def test_filters():
    def model(params, x):
        return [x @ w for w in jax.tree.leaves(params)]

    def taken(**options):
        rows = jaxmma.autocast(model, "mxfp8", **options).explain(params, normal(2, 128)).rows
        return [row.weight for row in rows if row.kernel]

    params = {"layers": [{"up": normal(128, 128)}], "router": normal(128, 127)}
    assert taken() == ["layers.0.up"]
    assert taken(filter="out") == ["router"]
    assert taken(filter=lambda path, leaf: (path, leaf.shape) == ("router", (128, 127))) == [
        "router"
    ]


def test_several_arguments_of_weights():
    cast = everywhere(lambda x, a, b: x @ a["w"] @ b, weights=(1, 2))
    assert [row.weight for row in cast.explain(X, {"w": W}, W).rows] == ["1.w", "2"]
    assert_same(cast(X, {"w": W}, W), dot(dot(X, W), W))


def test_explain():
    def model(p, x):
        h = x @ p["dense"]
        return h @ h.T, x @ (2 * p["scaled"]), p["dense"] @ p["small"], h @ p["small"]

    shapes = {"dense": (128, 256), "scaled": (128, 128), "small": (256, 4)}
    params = {name: jax.ShapeDtypeStruct(shape, jnp.bfloat16) for name, shape in shapes.items()}
    x = jax.ShapeDtypeStruct((8, 128), jnp.bfloat16)
    table = jaxmma.autocast(model, "fp8").explain(params, x)
    kernel = jaxmma.explain(x, params["dense"], recipe="fp8").kernel
    assert [tuple(row) for row in table.rows] == [
        ("dense", "[128, 256]", "8 x 128 x 256", "fp8_1x128 x fp8_128x128", kernel, ""),
        ("", "", "8 x 256 x 8", "", "", "left: neither operand is a weight"),
        ("scaled", "[128, 128]", "", "", "", "left: it goes to mul"),
        ("", "", "8 x 128 x 128", "", "", "left: neither operand is a weight"),
        ("small", "[256, 4]", "128 x 256 x 4", "", "", "left: both operands are weights"),
        ("small", "[256, 4]", "8 x 256 x 4", "", "", "left: K or N is below 128"),
    ]
    assert len(str(table).splitlines()) == table._repr_html_().count("<tr>") == 7


def test_a_gain_that_einsum_applies_is_left():
    cast = everywhere(lambda p, x: jnp.einsum("td,d->td", x, p[0]) @ p[1])
    assert notes(cast, (W[0], W), X) == ["left: it sums nothing", ""]


def test_integer_products_are_left():
    cast = everywhere(lambda w, x: lax.dot(x.astype(int), w, preferred_element_type=float) @ w)
    assert notes(cast, W, X) == ["left: it computes in int32", ""]


def test_leaves_that_are_not_arrays_pass_through_and_a_second_call_traces_nothing():
    calls = []

    def model(params, x, *, repeats):
        calls.append(repeats)
        for _ in range(repeats):
            x = params["activation"](x @ params["w"])
        return {"out": x, "name": params["name"]}

    cast, params = everywhere(model), {"w": W, "activation": jnp.tanh, "name": "tiny"}
    for repeats in (1, 1, 2, 1):
        result = cast(params, X, repeats=repeats)
    assert (calls, result["name"]) == ([1, 2], "tiny")
    assert_same(result["out"], jnp.tanh(dot(X, W)))


def test_a_leaf_that_can_change_is_read_again():
    @dataclasses.dataclass
    class Config:
        factor: float

    cast, config = everywhere(lambda w, x, config: x @ w * config.factor), Config(1)
    first = cast(W, X, config)
    config.factor = 2
    assert_same(cast(W, X, config), 2 * first)


def test_layers_that_share_a_trace_still_do():
    layer = jax.checkpoint(lambda w, x: jnp.tanh(x @ w))
    cast = everywhere(lambda ws, x: functools.reduce(lambda x, w: layer(w, x), ws, x))
    x = normal(6, 32)  # Under a mesh, X is on none, and has another type than later layers' inputs.
    found = equations(jax.make_jaxpr(cast)([W, W, W], x))
    assert len({id(eqn) for eqn in found if eqn.primitive.name == "jaxmma_recipe_dot"}) == 1
    assert [row.weight for row in cast.explain([W, W, W], X).rows] == ["0", "1", "2"]


def test_effects_happen_once():
    seen = []

    def model(w, x):
        jax.debug.callback(seen.append, 1)
        return x @ w

    jax.block_until_ready(with_gradients(everywhere(model), W, X))
    jax.effects_barrier()
    assert len(seen) == 1


def loss(w, x):
    return jnp.sum((x @ w) ** 2)


@pytest.mark.parametrize(
    "differentiated",
    [
        jax.grad(loss),
        jax.jit(jax.value_and_grad(loss)),
        jax.grad(jax.jit(loss)),
        jax.grad(jax.checkpoint(loss)),
        jax.grad(lambda w, x: lax.scan(lambda x, _: (x @ w, None), x, length=2)[0].sum()),
        lambda w, x: jax.jvp(loss, (w, x), (w, x)),
    ],
)
def test_a_function_that_is_already_differentiated(differentiated):
    with pytest.raises(ValueError, match=r"Swap the two: jax.grad\(jaxmma.autocast"):
        everywhere(differentiated)(W, X)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"filter": "kernel"}, r"(?s)filter='kernel' selects nothing.*\nw .*the filter leaves it"),
        ({"filter": None}, "default filter selects nothing.*filter='' takes them all"),
        ({"weights": 2}, "selects nothing.*weights= numbers"),
        ({"weights": 3}, "argument 3, but the call has 3"),
        ({"weights": "params"}, "weights must be the number"),
        ({"weights": ()}, "weights must be the number"),
        ({"filter": 3}, "filter must be"),
        ({"recipe": "int8"}, "recipe 'int8'"),
        ({"recipe": None}, "nothing to do.*quantize_weights"),
        ({"fn": {}}, "fn must be a function"),
    ],
)
def test_bad_input(options, words):
    defaults = {"fn": lambda p, x, y: x @ p["w"] + y, "recipe": "mxfp8", "filter": ""}
    with pytest.raises((TypeError, ValueError), match=words):
        jaxmma.autocast(**defaults | options)({"w": W}, X, X)
