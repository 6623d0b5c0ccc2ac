"""Models from other libraries, unedited."""

import functools
import math
import os
import pathlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gpu_compiler
import jaxmma
from models import (
    assert_same,
    assert_trains_alike,
    decoded,
    dot,
    everywhere,
    is_quantized,
    normal,
    with_gradients,
)

X = normal(2, 3, 32)


def assert_serves(fn, params, *args, count):
    """Returns the quantized parameters."""
    small = jaxmma.quantize_weights(fn, params, *args, format="nvfp4", filter="")
    assert sum(map(is_quantized, jax.tree.leaves(small, is_quantized))) == count
    cast = jaxmma.autocast(fn)
    assert not [row for row in cast.explain(small, *args).rows if row.note.startswith("decoded")]
    with jax.default_matmul_precision("highest"):
        assert_same(cast(small, *args), fn(decoded(small), *args))
    return small


def test_linen():
    linen = pytest.importorskip("flax.linen")

    class Block(linen.Module):
        dot: object = None

        @linen.compact
        def __call__(self, x, _):
            hooks = {"qkv_dot_general": self.dot, "out_dot_general": self.dot}
            x = linen.MultiHeadAttention(2, use_bias=False, **hooks)(x)
            return linen.Dense(32, dot_general=self.dot)(x), None

    axes = {"variable_axes": {"params": 1}, "split_rngs": {"params": True}, "length": 2}
    stack = linen.scan(linen.remat(Block), **axes)
    shapes = jax.eval_shape(stack().init, jax.random.key(0), X, None)
    params = jax.tree.map(lambda x: normal(*x.shape), shapes)
    plain, by_hand = (lambda p, x, own=own: stack(own).apply(p, x, None)[0] for own in (None, dot))
    assert_trains_alike(everywhere(plain), by_hand, params, X)
    assert_serves(plain, params, X, count=5)


def test_nnx(nnx):
    def build(**options):
        def layer(kernel):
            return nnx.Linear(32, 32, kernel_init=lambda *_: kernel, rngs=nnx.Rngs(0), **options)

        return nnx.vmap(layer)(normal(2, 32, 32))

    @nnx.jit
    def apply(stack, x):
        layer = nnx.remat(lambda layer, x: jnp.tanh(layer(x)))
        return nnx.scan(layer, in_axes=(0, nnx.Carry), out_axes=nnx.Carry)(stack, x)

    got = with_gradients(everywhere(apply, weights=0), build(), X)
    wanted = with_gradients(apply, build(dot_general=dot), X)
    assert_same(jax.tree.leaves(got), jax.tree.leaves(wanted))
    assert [row.weight for row in everywhere(apply).explain(build(), X).rows if row.kernel] == [
        "kernel"
    ]
    assert_serves(apply, build(), X, count=1)


def test_nnx_state_is_updated(nnx):
    def after_two_steps(loss, **options):
        rngs = nnx.Rngs(0)
        linear = nnx.Linear(32, 8, kernel_init=lambda *_: normal(32, 8), rngs=rngs, **options)
        model = nnx.Sequential(linear, nnx.Dropout(0.5, rngs=rngs), nnx.BatchNorm(8, rngs=rngs))
        step = nnx.jit(nnx.value_and_grad(loss))
        losses = [step(model, X)[0] for _ in range(2)]
        assert losses[0] != losses[1]
        return losses, jax.tree.leaves(nnx.state(model, nnx.BatchStat))

    def loss(model, x):
        return jnp.sum(model(x) ** 3)

    assert_same(after_two_steps(everywhere(loss)), after_two_steps(loss, dot_general=dot))


def test_equinox():
    equinox = pytest.importorskip("equinox")
    mlp = equinox.nn.MLP(32, 8, 64, depth=1, key=jax.random.key(0))

    def plain(mlp, x):
        return jax.vmap(jax.vmap(mlp))(x)

    def by_hand(mlp, x):
        first, last = mlp.layers
        return dot(mlp.activation(dot(x, first.weight.T) + first.bias), last.weight.T) + last.bias

    def gradients(fn):
        return equinox.filter_jit(equinox.filter_value_and_grad(lambda m: (fn(m, X) ** 2).sum()))(
            mlp
        )

    assert_same(gradients(everywhere(plain)), gradients(by_hand))
    assert_serves(plain, mlp, X, count=2)


def assert_learns(loss, params):
    step = jax.jit(jax.value_and_grad(jaxmma.autocast(loss, "mxfp8", filter="")))
    losses = []
    for _ in range(10):
        value, gradients = step(params)
        params = jax.tree.map(lambda p, g: p - 0.02 * g, params, gradients)
        losses.append(value)
    assert losses[-1] < 0.8 * losses[0]


def test_penzais_llama():
    pz = pytest.importorskip("penzai.pz", reason="needs penzai, a published model library")
    from penzai.models.transformer.variants import llamalike_common as llama

    config = llama.LlamalikeTransformerConfig(
        num_kv_heads=2,
        query_head_multiplier=2,
        embedding_dim=64,
        projection_dim=16,
        mlp_hidden_dim=96,
        num_decoder_blocks=2,
        vocab_size=40,
        mlp_variant="swiglu",
        tie_embedder_and_logits=True,
    )
    model = pz.freeze_variables(llama.build_llamalike_transformer(config, jax.random.key(0)))
    tokens = jnp.arange(8) * 3

    def logits(model, tokens):
        return model(pz.nx.wrap(tokens, "seq")).unwrap("seq", "vocabulary")

    def loss(model):
        return -jax.nn.log_softmax(logits(model, tokens))[jnp.arange(7), tokens[1:]].mean()

    assert_learns(loss, model)
    assert_serves(logits, model, tokens, count=15)
    for recipe in ("fp8", "mxfp8"):
        cast = everywhere(logits, recipe)
        np.testing.assert_array_equal(cast(model, tokens)[:7], cast(model, tokens.at[7].set(1))[:7])


@pytest.fixture
def llama(monkeypatch):
    monkeypatch.syspath_prepend(pathlib.Path(__file__).parents[2] / "examples")
    import llama_model

    return llama_model


@pytest.mark.skipif(
    os.environ.get("JAXMMA_TEST_DOWNLOADS") != "1", reason="set JAXMMA_TEST_DOWNLOADS=1 to download"
)
def test_smollm2_in_nvfp4(llama):
    config, params = llama.load("HuggingFaceTB/SmolLM2-135M-Instruct", jnp.bfloat16)
    step = functools.partial(llama.forward, config)
    args = jnp.array([504]), jnp.int32(0), llama.empty_cache(config, 32)
    small = jaxmma.quantize_weights(step, params, *args, format="nvfp4")
    before, after = (sum(x.nbytes for x in jax.tree.leaves(tree)) for tree in (params, small))
    compiled = jax.jit(jaxmma.autocast(step)).lower(small, *args).compile()
    shapes = re.findall(r"\bb?f\d+\[([\d,]+)\]", compiled.as_text())
    largest = max(math.prod(map(int, shape.split(","))) for shape in shapes)
    workspace = compiled.memory_analysis().temp_size_in_bytes
    print(f"{after:,} of {before:,} bytes; workspace {workspace:,}; largest floats {largest:,}")
    assert after <= 0.3 * before
    assert max(largest, workspace) < params["embed_tokens"].size / 2
    got, wanted = (np.float32(out[0][0]) for out in (compiled(small, *args), step(params, *args)))
    assert np.corrcoef(got, wanted)[0, 1] > 0.9


@pytest.mark.parametrize("stored", [False, True])
def test_a_shared_input_is_quantized_once_on_a_gpu(stored):
    gpu_compiler.require()

    def projections(params, x):
        return [x.astype(jnp.bfloat16) @ w for w in params]

    def quantizers(count):
        # Large enough for the tiled GEMM: the streaming kernel quantizes its own tokens.
        x = jax.ShapeDtypeStruct((8192, 4096), jnp.float32)
        params = [jax.ShapeDtypeStruct((4096, 4096), jnp.bfloat16)] * count
        cast = jaxmma.autocast(projections, "mxfp8")
        if stored:
            store = functools.partial(jaxmma.quantize_weights, projections, format="mxfp8")
            params, fn = jax.eval_shape(store, params, x), cast
        else:
            fn = functools.partial(with_gradients, cast)
        gpu = jax.sharding.SingleDeviceSharding(gpu_compiler.devices()[0])
        text = gpu_compiler.Compiled(fn, *gpu_compiler.placed((params, x), gpu)).text
        return len(re.findall(r'target="jaxmma_quantize', text))

    # In training, each product also quantizes its own weight and its own gradient.
    assert (quantizers(1), quantizers(3)) == ((1, 1) if stored else (3, 7))
