"""Split products under vmap, scan, checkpoint and forward mode, and what their kernels see."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import epilogues
import jaxmma
import stand_ins
from jaxmma import Recipe
from jaxmma._src.core.operand import Operand
from jaxmma._src.primitives.dot import bind_dot
from jaxmma.diagnostics import count_rescues
from layers import pulled_back
from sharded import Program, assert_identical, assert_same, assert_sharded, both_kinds, draw, mesh

FSDP = {("all-gather", "u8"), ("reduce-scatter", "f32")}
layer = functools.partial(jaxmma.scaled_dot, recipe="mxfp8")


def check(function, kind, arrays, specs, **options):
    with jax.set_mesh(mesh(kind)):
        program = Program(function, *jax.device_put(tuple(arrays), specs), **options)
    assert_same(program.results, jax.jit(lambda *args: function(*args))(*arrays))
    return program


@both_kinds
@pytest.mark.parametrize("inner", [lambda f: f, jax.jit], ids=["traced", "jitted"])
@pytest.mark.parametrize("recipe", ["mxfp8", Recipe("nvfp4", "nvfp4_16x16", "nvfp4")], ids=str)
def test_vmap_over_a_split_batch(recipe, inner, kind):
    mapped = jax.vmap(inner(functools.partial(jaxmma.scaled_dot, recipe=recipe)), (0, None))
    arrays = draw((8, 32, 128), (128, 64), (8, 32, 64))
    # JAX lets no shared array lie along the Explicit axis that is mapped.
    specs = P("data"), P("data") if kind == "Auto" else P(), P("data")
    program = check(
        functools.partial(pulled_back, mapped),
        kind,
        arrays,
        specs,
        out_shardings=(specs[0], *specs[:2]),
    )
    assert program.kinds(least=1024) == (FSDP if kind == "Auto" else {("all-reduce", "f32")})


@pytest.mark.parametrize("batch", [None, "data"])
def test_vmap_over_split_sequences(batch):
    arrays = draw((8, 64, 128), (128, 64), (8, 64, 64))
    step = functools.partial(pulled_back, jax.vmap(layer, (0, None)))
    program = check(step, "Explicit", arrays, (P(batch, "model"), P(), P(batch, "model")))
    assert program.moves() == [("all-reduce", "f32", arrays[1].nbytes)]


@both_kinds
@pytest.mark.parametrize("in_axes", [(0, 0), (None, 0)], ids=str)
def test_vmap_over_experts(in_axes, kind):
    x, w, dy = draw((8, 32, 64), (8, 64, 128), (8, 32, 128))
    columns = P("data", None, "model")
    x, spec = (x, P("data")) if in_axes[0] == 0 else (x[0], P())
    step = functools.partial(pulled_back, jax.vmap(layer, in_axes))
    program = check(step, kind, (x, w, dy), (spec, columns, columns))
    if kind == "Explicit" or in_axes[0] == 0:
        assert program.kinds() == {("all-reduce", "f32")}


@both_kinds
def test_gradients_of_each_example(kind):
    step = jax.vmap(functools.partial(pulled_back, layer), (0, None, 0))
    arrays = draw((8, 32, 64), (64, 64), (8, 32, 64))
    assert check(step, kind, arrays, (P("data"), P(), P("data"))).moves() == []


@both_kinds
def test_vmap_of_conversions(kind):
    (x,) = draw((8, 64, 64))
    function = jax.vmap(lambda x: jaxmma.dequantize(jaxmma.quantize(x, "nvfp4")))
    with jax.set_mesh(mesh(kind)):
        program = Program(function, jax.device_put(x, P("data", "model")))
    assert_identical(program.results, function(x))
    assert program.moves() == [("all-reduce", "s32", 8)]


@both_kinds
@pytest.mark.parametrize("policy", ["none", None, jaxmma.scaled_dots_saveable])
def test_scan_over_layers(policy, kind):
    def block(x, w):
        return layer(x, w), None

    def model(x, w):
        return jax.lax.scan(
            block if policy == "none" else jax.checkpoint(block, policy=policy), x, w
        )[0]

    x, w, dy = draw((4, 32, 128), (2, 128, 128), (4, 32, 128))
    specs = P("data"), P(None, "data"), P("data")
    step = functools.partial(pulled_back, model)
    program = check(step, kind, (x, w, dy), specs, out_shardings=(specs[0], *specs[:2]))
    assert program.kinds() == FSDP


@both_kinds
def test_scan_over_stored_layers(kind):
    x, w = draw((8, 128), (2, 128, 128))
    q = jaxmma.quantize(w, "nvfp4", axis=1)

    def model(x, q):
        return jax.lax.scan(lambda x, q: (jaxmma.scaled_dot(x, q), None), x, q)[0]

    program = check(model, kind, (x, q), (P("data"), q.storage_spec(P(None, "data"))))
    assert program.kinds() == {("all-gather", "u8")}


@both_kinds
@pytest.mark.parametrize("mapped", [False, True])
def test_forward_mode(mapped, kind):
    def function(x, w):
        return jax.jvp(layer, (x, w), (x, w))

    function = jax.vmap(function, (0, None)) if mapped else function
    arrays = draw((4, 32, 128), (128, 64))
    program = check(function, kind, arrays, (P("data"), P(None, "model")))
    assert program.moves() == []


@both_kinds
def test_a_recipe_with_stored_weights(kind):
    x, w, dy = draw((128, 128), (128, 64), (128, 64))
    q = jaxmma.quantize(w, "mxfp4", axis=0)

    def step(x, q, dy):
        y, pull_back = jax.vjp(lambda x: layer(x, q), x)
        return y, pull_back(dy)

    program = check(step, kind, (x, q, dy), (P("data"), q.storage_spec(P("data")), P("data")))
    assert program.kinds() == {("all-gather", "u8")}


@both_kinds
def test_eager_gradients_without_a_mesh_context(kind):
    arrays = draw((128, 128), (128, 64), (128, 64))
    results = pulled_back(layer, *jax.device_put(arrays, jax.NamedSharding(mesh(kind), P("data"))))
    assert_same(results, pulled_back(layer, *arrays))
    assert_sharded(results[0], P("data"))


@both_kinds
def test_empty_arrays(kind):
    arrays = np.ones((0, 64), np.float32), np.ones((64, 64), np.float32)
    step = jax.grad(lambda x, w: layer(x, w).sum(), 1)
    check(step, kind, arrays, (P("data"), P(None, "model")))


@both_kinds
def test_einsum(kind):
    def attend(x, w):
        return jnp.einsum("bsd,dhk->bshk", x, w, _dot_general=layer)

    arrays = draw((4, 32, 128), (128, 4, 32), (4, 32, 4, 32))
    specs = P("data"), P("data", "model"), P("data", None, "model")
    step = functools.partial(pulled_back, attend)
    program = check(step, kind, arrays, specs, out_shardings=(specs[2], *specs[:2]))
    assert program.kinds() == FSDP | {("all-reduce", "f32")}


@both_kinds
@pytest.mark.parametrize("options", [{"recipe": "mxfp8"}, {"weights": "nvfp4"}], ids=str)
def test_a_flax_layer(nnx, options, kind):
    from jaxmma.nnx import quantize_model

    x, w = draw((4, 32, 128), (128, 64))

    def apply(x, w, **sharding):
        linear = nnx.Linear(128, 64, use_bias=False, rngs=nnx.Rngs(0))
        linear.kernel = nnx.Param(w)
        return quantize_model(linear, **options)(x, **sharding)

    with jax.set_mesh(mesh(kind)):
        args = jax.device_put((x, w), (P(None, None, "model"), P("model")))
        program = Program(functools.partial(apply, out_sharding=P("model")), *args)
    assert_same(program.results, apply(x, w))
    assert program.kinds(least=8) == {("reduce-scatter", "f32")}


def test_gradients_of_each_example_for_weights_on_no_mesh():
    x, w, dy = draw((8, 32, 64), (64, 64), (8, 32, 64))
    step = jax.vmap(lambda x, dy: pulled_back(layer, x, w, dy))
    check(step, "Explicit", (x, dy), P("data"))


@both_kinds
def test_stored_flax_kernels_with_split_heads(nnx, kind):
    from jaxmma.nnx import quantize_model

    x, kernel = draw((4, 2, 128), (2, 128, 3, 4, 32))

    def apply(x, kernel):
        options = {"axis": (-2, -1), "use_bias": False, "rngs": nnx.Rngs(0)}
        dense = nnx.LinearGeneral((2, 128), (3, 4, 32), **options)
        dense.kernel.set_value(kernel)
        return quantize_model(dense, weights="mxfp4")(x)

    expected = apply(jnp.asarray(x), jnp.asarray(kernel))
    with jax.set_mesh(mesh(kind)):
        heads = jax.device_put(kernel, P(None, None, None, "model"))
        assert_same(apply(jax.device_put(x, P("data", None, "model")), heads), expected)
        out = apply(jax.device_put(x, P("data")), heads)
    assert_same(out, expected)
    if kind == "Explicit":
        assert_sharded(out, P("data", None, "model"))


def test_an_empty_ragged_product_outside_a_mesh_context():
    split = jax.NamedSharding(mesh("Explicit"), P("data"))
    x, w = jax.device_put((np.ones((0, 32), np.float32), np.ones((4, 32, 8), np.float32)), split)
    assert jaxmma.ragged_scaled_dot(x, jaxmma.quantize(w, "mxfp4", 1), [0] * 4).shape == (0, 8)


@pytest.mark.parametrize("kind", ["Explicit", "Auto", "Explicit,Auto"])
def test_rescues_are_counted_on_every_device(kind):
    x, w, dy = draw((128, 64), (64, 128), (128, 128))
    with jax.set_mesh(mesh(kind)), stand_ins.counting_kernel(), count_rescues() as count:
        x, w, dy = jax.device_put((x, w, dy), (P("data"), P(None, "model"), P("data", "model")))
        jax.jit(functools.partial(pulled_back, layer))(x, w, dy)
    # Two devices each have a partial sum of dx, and four one of dw.
    assert (count.tiles, count.rescued) == (dy.size + 2 * x.size + 4 * w.size, 3 * 8)


@both_kinds
@pytest.mark.parametrize(
    ("format", "split", "fused"),
    [
        ("mxfp8", "m", True),
        ("fp8_1x128", "k", True),
        ("fp8_row", "m", True),
        ("fp8_row", "k", False),
        ("nvfp4", "m", False),
        ("nvfp4", "n", True),
    ],
)
def test_a_kernel_quantizes_its_shard_only_if_no_scale_spans_two(format, split, fused, kind):
    x, w = draw((32, 512), (512, 64))
    q = jaxmma.quantize(w, "mxfp4", axis=0)
    m, n, k = ("data" if split == axis else None for axis in "mnk")

    def run():
        def multiply(x, q):
            return jaxmma.scaled_dot(x, q, recipe=Recipe(format, None, None), out_sharding=P(m, n))

        with jax.set_mesh(mesh(kind)):
            return Program(multiply, *jax.device_put((x, q), (P(m, k), q.storage_spec(P(k, n)))))

    with stand_ins.quantizing_kernel(fuses=False):
        expected = run()
    with stand_ins.quantizing_kernel() as seen:
        program = run()
    assert [product.pending is not None for product in seen] == [fused]
    assert_identical(program.results, expected.results)
    assert program.moves() == expected.moves()
    assert not (fused and 'custom_call_target="jaxmma_quantize' in program.text)


@both_kinds
def test_activations_are_gathered_quantized_unless_a_kernel_quantizes_them(kind):
    x, w = draw((32, 128), (128, 64))
    q = jaxmma.quantize(w, "mxfp4", axis=0)
    with jax.set_mesh(mesh(kind)):
        args = jax.device_put((x, q), (P("data"), q.storage_spec(P(None, "data"))))
        program = Program(functools.partial(layer, out_sharding=P(None, "data")), *args)
    assert program.kinds() == {("all-gather", "u8")}


@pytest.mark.parametrize("stored", [False, True], ids=["recipe", "stored"])
def test_vmap_of_shard_map_along_a_named_axis(stored):
    x, w, dy = draw((4, 64, 64), (64, 32), (4, 64, 32))
    q = jaxmma.quantize(w, "mxfp4", axis=0)

    def stage(x, w):
        return jaxmma.scaled_dot(x, q) if stored else layer(x, w)

    def step(**options):
        rows = P("model")
        split = jax.shard_map(stage, in_specs=(rows, P()), out_specs=rows)
        return jax.jit(functools.partial(pulled_back, jax.vmap(split, (0, None), **options)))

    with jax.set_mesh(mesh("Auto")):
        assert_same(step(spmd_axis_name="data")(x, w, dy)[:2], step()(x, w, dy)[:2])


@pytest.mark.parametrize("k", [None, "model"])
def test_an_epilogue_follows_the_whole_sum(k):
    product = epilogues.product("relu")
    n = None if k else "model"

    def placed(product):
        lhs, rhs = jax.tree.map(
            jax.lax.with_sharding_constraint,
            (product.lhs.data, product.rhs.data),
            (P(None, "data", k), P(None, n, k)),
        )
        product = dataclasses.replace(product, lhs=Operand(lhs), rhs=Operand(rhs))
        return jax.lax.with_sharding_constraint(bind_dot(product, None), P(None, "data", "model"))

    with jax.set_mesh(mesh("Auto")):
        program = Program(placed, product)
    assert_same(program.results, np.float32(epilogues.reference(product)))
    assert ("all-reduce", "f32") in program.kinds() if k else program.moves() == []
