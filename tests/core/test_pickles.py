"""Pickles name public things only, and those that jaxmma 0.1.0 wrote still load."""

import functools
import operator
import pathlib
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmma
import jaxmma.diagnostics

# Written by commit d2e7f24, from X.
FOLDER = pathlib.Path(__file__).parents[1] / "data" / "pickles"
X = np.arange(128, dtype=np.float32).reshape(64, 2) / 16


def first(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


def again(name, protocol):
    """What this release writes for the same objects."""
    pickled = pickle.dumps(first(name), protocol)
    assert b"jaxmma._" not in pickled
    return pickle.loads(pickled)


@pytest.fixture(params=["first", 2, 5])
def load(request):
    return first if request.param == "first" else functools.partial(again, protocol=request.param)


def test_functions_and_classes(load):
    names = load("names")
    assert len(names) == 20
    for name, loaded in names.items():
        assert loaded is operator.attrgetter(name)(jaxmma)


def test_values(load):
    values = load("values")
    assert values["partial"].func is jaxmma.scaled_dot
    assert values["partial"].keywords == {"recipe": jaxmma.Recipe.named("nvfp4")}
    for name, element in values["elements"].items():
        assert element is jaxmma.Format.named(name).element
    for name, scale in values["scales"].items():
        assert scale is jaxmma.Format.named(name).scale
    report = jaxmma.compare_formats({"w": X, "b": X[0]}, ["mxfp4", "nvfp4"], axis=0)
    assert (str(values["report"]), values["report"].skipped) == (str(report), ("b",))
    assert values["plan"].kernel == "xla"
    assert "chosen by the caller" in str(values["plan"])
    q = jaxmma.quantize(X[:45], "nvfp4", 0)
    jax.tree.map(np.testing.assert_array_equal, values["array"], q)
    assert values["static"] == q.tree_flatten()[1]


def test_a_quantized_flax_layer(nnx, load):
    from jaxmma.nnx import quantize_model

    saved = load("nnx")
    assert saved["function"] is quantize_model
    layer = quantize_model(nnx.Linear(64, 2, rngs=nnx.Rngs(0)), weights="mxfp4", recipe="mxfp8")
    assert saved["dot_general"] == layer.dot_general
    assert saved["promote_dtype"] == layer.promote_dtype
    assert type(saved["state"]["kernel"]) is type(layer.kernel)
    nnx.update(layer, saved["state"])
    assert layer(jnp.ones(64)).tolist() == [252, 256]


def test_every_export_is_pickled_by_its_public_name():
    for module in (jaxmma, jaxmma.diagnostics):
        for name in set(module.__all__) - {"__version__"}:
            pickled = pickle.dumps(getattr(module, name), protocol=0)
            assert pickled.startswith(f"c{module.__name__}\n{name}\n".encode())


def test_a_process_that_has_not_imported_jaxmma_loads_them():
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer)['partial'].func.__name__)"
    with (FOLDER / "values.pickle").open("rb") as file:
        printed = subprocess.check_output([sys.executable, "-c", program], stdin=file, text=True)
    assert printed == "scaled_dot\n"
