"""Importing jaxmma, and loading its CUDA module only where that is safe."""

import os
import pathlib
import re
import subprocess
import sys
import types
from contextlib import nullcontext
from unittest import mock

import jax
import pytest

import jaxmma
from abstract import lowered, operands
from jaxmma._src.analysis import selfcheck
from jaxmma._src.backends import planner
from jaxmma._src.backends.cuda import library
from jaxmma._src.backends.target import default_target
from jaxmma._src.mesh import internals
from machine import handlers, lower_for_cuda


@pytest.fixture
def register(monkeypatch):
    monkeypatch.setattr(jax.ffi, "register_ffi_target", mock.Mock())
    return jax.ffi.register_ffi_target


def load(monkeypatch, jaxlib="0.10.2", driver=13000, runtime=13010):
    module = types.SimpleNamespace(
        jaxlib_version=jaxlib,
        runtime_version=runtime,
        driver_version=lambda: driver,
        architectures="80,90a",
        handlers=lambda: {"jaxmma_example": "capsule"},
    )
    monkeypatch.setitem(sys.modules, "jaxmma._cuda", module)
    return library.load()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("driver", [0, 13010, 14020], ids=["none", "same", "newer"])
def test_a_compatible_module_is_registered(monkeypatch, register, driver):
    assert load(monkeypatch, driver=driver) == library.Library(
        ("80", "90a"), handlers=("jaxmma_example",)
    )
    register.assert_called_once_with("jaxmma_example", "capsule", platform="CUDA")


@pytest.mark.parametrize(
    ("gpu", "driver", "has_kernels"),
    [
        ("A100", 13000, True),
        ("A40", 13000, True),
        ("H100", 13000, True),
        ("sm_130", 13000, False),
        ("sm_130", 13010, True),
    ],
)
def test_an_older_driver_runs_machine_code_but_no_ptx(
    monkeypatch, register, pretend_gpu, gpu, driver, has_kernels
):
    pretend_gpu(gpu)
    monkeypatch.setattr(library, "LIBRARY", load(monkeypatch, driver=driver))
    mx = ("mxfp8", "mxfp8")
    for lower in (lambda: lowered(mx), lambda: lower_for_cuda(jaxmma.dequantize, operands(mx)[0])):
        fix = "JAXMMA_CUDA_ARCHS=130, or upgrade the NVIDIA driver from CUDA 13.0 to 13.1"
        with nullcontext() if has_kernels else pytest.warns(jaxmma.SlowPathWarning, match=fix):
            assert bool(handlers(lower())) == has_kernels


@pytest.mark.parametrize(("runtime", "has_families"), [(12080, False), (12090, True)])
def test_family_targets_came_with_cuda_12_9(monkeypatch, register, runtime, has_families):
    assert load(monkeypatch, runtime=runtime).has_families == has_families


@pytest.mark.parametrize(
    ("versions", "fix"),
    [({"jaxlib": "0.100.0"}, "upgrade jaxlib"), ({"driver": 12080}, "upgrade the driver")],
)
def test_an_incompatible_module_is_not(monkeypatch, register, versions, fix):
    with pytest.warns(RuntimeWarning, match=fix):
        loaded = load(monkeypatch, **versions)
    assert loaded.architectures == ()
    assert fix in loaded.failure
    register.assert_not_called()


@pytest.mark.filterwarnings("error")
def test_a_cpu_only_build_loads_silently(monkeypatch, register):
    monkeypatch.setitem(sys.modules, "jaxmma._cuda", None)
    assert library.load() == library.Library()
    register.assert_not_called()


def test_a_broken_module_gives_a_warning():
    broken = mock.patch("importlib.import_module", side_effect=ImportError("undefined symbol"))
    with broken, pytest.warns(RuntimeWarning, match="undefined symbol"):
        loaded = library.load()
    assert "reinstall" in loaded.failure


def test_jaxmma_works_after_jaxs_private_names_have_moved():
    """JAX's own modules have imported these by the time that they go."""
    script = """if True:
        import sys, jax, jaxlib, jax.experimental.custom_partitioning, jax.extend.core
        del jax._src.xla_bridge.backends_are_initialized
        sys.modules["jax._src.sharding_impls"] = sys.modules["jaxlib.xla_client"] = None
        del jax._src.sharding_impls, jaxlib.xla_client
        import jaxmma
        assert jaxmma._src.mesh.internals.missing_for_auto_axes()
        q = jaxmma.quantize(jax.numpy.ones((2, 32)), "mxfp8")
        assert jaxmma.scaled_dot(q, q.mT).tolist() == [[32, 32]] * 2
    """
    result = run_python("-W", "error::UserWarning", "-c", script, JAX_PLATFORMS="cpu")
    assert result.returncode == 0, result.stderr


def test_this_jax_has_the_private_names():
    assert internals.missing_for_auto_axes() == internals.missing_for_partitioner() == []


def test_the_self_check_is_brief_and_lines_up(on_cpu):
    result = run_python("-m", "jaxmma", JAX_PLATFORMS="cpu")
    assert result.returncode == 0, result.stderr
    lines = result.stdout.split("\n\n")[1].splitlines()
    rows = [re.fullmatch(r"(\w+) {2,}(ok|skipped) {2,}(.+)", line) for line in lines]
    own = [name for name in planner.KERNELS if name.startswith("cpu_")]
    assert [row[1] for row in rows] == ["xla", "quantize", "dequantize", *own, "others"]
    assert len({(row.start(2), row.start(3)) for row in rows}) == 1
    assert rows[-1][3] == f"{len(planner.KERNELS) - len(own)} kernels for other hardware"


@pytest.mark.parametrize("gpu", ["A100", "L4", "H100", "B200", "GeForce RTX 5090"])
def test_the_self_check_knows_a_product_for_each_kernel(pretend_gpu, gpu):
    operands = [selfcheck._operands(selfcheck._ROWS[0], *pair) for pair in selfcheck._PAIRS]
    operands = jax.eval_shape(lambda: operands)
    pretend_gpu(gpu, ("80", "89", "90a", "100", "120"))
    names = [name for name, own in planner.KERNELS.items() if not own.unavailable(default_target())]
    assert len(names) >= 4
    assert [n for n in names if not any(selfcheck._accepts(n, *pair) for pair in operands)] == []


def run_python(*arguments, **variables):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=pathlib.Path(jaxmma.__file__).parents[1],
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )


def test_importing_and_tracing_start_no_backend():
    """Starting any backend would fail, since no platform has this name."""
    script = """if True:
        import jax, jaxmma, jaxmma.diagnostics
        jax.eval_shape(lambda x: jaxmma.quantize(x, "mxfp8"), jax.ShapeDtypeStruct((32,), "f4"))
    """
    result = run_python("-c", script, JAX_PLATFORMS="nonexistent")
    assert result.returncode == 0, result.stderr
