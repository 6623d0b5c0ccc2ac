"""One suite for every implementation that this machine can run.

JAXMMA_REFERENCE_DATA          The folder of answers from outside implementations.
JAXMMA_REQUIRE_GPU=1           Makes a missing GPU, or a build without kernels for it, an error.
JAXMMA_REQUIRE_GPU_COMPILER=1  Likewise for jax's CUDA plugin, and a build for sm_90.
JAXMMA_TEST_KERNELS            Limits products to these kernels, as in "xla,sm90_fp8".
JAXMMA_TEST_INSTRUCTIONS       The CPU kernels to use: "avx512", "avx2" or "portable".
JAXMMA_TEST_LARGE=1            Adds the CPU's tests of over 2^31 elements, which take 5 GB.
JAXMMA_TEST_DOWNLOADS=1        Adds the tests that download a model.
"""

import contextlib
import os
import pathlib

import pytest

# Workers share one GPU and the cores, and tuning a product takes longer than testing it.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_autotune_level=0")

pytest.register_assert_rewrite("ffi_calls", "machine", "oracle", "problems", "sharded")


def pytest_configure(config):
    import machine

    machine.wanted_kernels()
    config.addinivalue_line("markers", "gpu: needs an NVIDIA GPU, and kernels built for it")
    config.addinivalue_line("markers", "native: needs kernels for the default device, CPU or GPU")
    config.addinivalue_line("markers", "memcheck: a compact subset to run under compute-sanitizer")
    # pytest-xdist's default hands out long runs of neighbours, and the slow tests are neighbours.
    chosen = any(str(arg).startswith("--dist") for arg in config.invocation_params.args)
    if config.getoption("dist", None) == "load" and not chosen:
        config.option.dist = "worksteal"


def pytest_generate_tests(metafunc):
    import machine

    if "implementation" in metafunc.fixturenames:
        native = pytest.param("native", marks=pytest.mark.native)
        metafunc.parametrize(
            "implementation", ["xla"] if machine.native_refusal() else ["xla", native]
        )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """On a GPU, `-m gpu` also selects the tests that any native backend can run."""
    import machine

    for item in items:
        if item.get_closest_marker("native") and not machine.refusal():
            item.add_marker(pytest.mark.gpu)


def pytest_runtest_setup(item):
    import machine

    if os.environ.get("JAXMMA_REQUIRE_GPU") == "1" and (missing := machine.missing_kernels()):
        pytest.fail(f"JAXMMA_REQUIRE_GPU=1, but {missing}", pytrace=False)
    if item.get_closest_marker("gpu") and (reason := machine.refusal()):
        pytest.skip(reason)
    if item.get_closest_marker("native") and (reason := machine.native_refusal()):
        pytest.skip(reason)


@pytest.fixture(scope="session")
def reference_data():
    folder = os.environ.get("JAXMMA_REFERENCE_DATA")
    if not folder:
        pytest.skip("JAXMMA_REFERENCE_DATA is not set")
    return pathlib.Path(folder)


@pytest.fixture(scope="session")
def layer_products(reference_data):
    """The [M, K] and [N, K] operands of a GPT-2 layer's forward and backward products."""
    import ml_dtypes
    import numpy as np
    import safetensors

    raw = (reference_data / "layers" / "gpt2-h.3.mlp.c_fc.safetensors").read_bytes()
    tensors = {
        name: np.frombuffer(entry["data"], ml_dtypes.bfloat16).reshape(entry["shape"])
        for name, entry in safetensors.deserialize(raw)
    }
    x, w, dy = (tensors[name].astype(np.float32) for name in ("x", "w", "dy"))
    return {"forward": (x, w.T), "input gradient": (dy, w), "weight gradient": (x.T, dy.T)}


@pytest.fixture
def nnx():
    """Flax's module, which may be installed and still fail to import with a newer jax."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


@pytest.fixture
def on_cpu():
    """Runs a test on the CPU kernels, even beside a GPU."""
    import jax

    from jaxmma._src.backends.cpu import library
    from jaxmma._src.backends.target import Target

    if reason := library.unavailable(Target("cpu")):
        pytest.skip(reason)
    if "cpu" not in (jax.config.jax_platforms or "cpu"):
        pytest.skip("JAX_PLATFORMS leaves out the CPU")
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        yield


@pytest.fixture
def pretend_gpu(monkeypatch):
    """A function that makes the rest of a test plan for a named GPU, with any build of jaxmma."""
    import jax

    from jaxmma._src.backends.cuda import library

    with contextlib.ExitStack() as stack:

        def pretend(name="H100", architectures=("80", "90a"), failure=None):
            monkeypatch.setattr(library, "LIBRARY", library.Library(architectures, failure))
            device = jax.sharding.AbstractDevice(f"NVIDIA {name}", None, "cuda")
            mesh = jax.sharding.AbstractMesh((), (), abstract_device=device)
            stack.enter_context(jax.sharding.use_abstract_mesh(mesh))

        yield pretend


@pytest.fixture
def add_format(monkeypatch):
    """A function that adds a format to jaxmma's Python table and to the oracle's, and names it."""
    import oracle
    from jaxmma._src.core import formats

    rules = {"E8M0": formats.ScaleRule.MX, "FLOAT32": formats.ScaleRule.FP8}

    def add(element, block, scale):
        name = f"{element}_{block[0]}x{block[1]}_{scale}".lower()
        public = formats.Element[element], block, formats.ScaleType[scale]
        monkeypatch.setitem(formats._TRAITS, name, formats._Traits(*public, rules[scale], False))
        monkeypatch.setitem(formats.FORMATS, name, formats.Format(name, *public))
        spec = oracle.Spec(getattr(oracle, element), *block, scale.lower())
        monkeypatch.setitem(oracle.FORMATS, name, spec)
        monkeypatch.setitem(oracle.SPECS, name, spec)
        return name

    return add
