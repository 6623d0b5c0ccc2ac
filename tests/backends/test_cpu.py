"""What is particular to the CPU kernels. The common suite checks their arithmetic."""

import functools
import os
import pathlib
import subprocess
import sys
import types
from unittest import mock

import jax
import numpy as np
import pytest

import families
import jaxmma
import oracle
from jaxmma._src.backends import debug
from jaxmma._src.backends.cpu import library
from machine import handlers, lower_for
from problems import HIGHEST, Problem, assert_none, case_id, violation

FEW, MANY = "cpu_weight_only", "cpu_dequant_gemm"


lowered = functools.partial(lower_for, "cpu")


def round_trip(x, implementation=None):
    q = jaxmma.quantize(x, "nvfp4", 0, implementation=implementation)
    return jaxmma.dequantize(q, implementation=implementation)


@pytest.mark.parametrize(
    ("kinds", "shape", "kernel", "calls"),
    [
        (("float32", "mxfp4"), (1, 300, 96), FEW, [FEW]),
        (("mxfp8", "nvfp4"), (8, 300, 96), FEW, [FEW]),
        (("fp8_row", "bfloat16"), (300, 8, 96), FEW, [FEW]),
        (("bfloat16", "mxfp4"), (1024, 300, 96), MANY, ["dequantize"]),
        (("mxfp8", "bfloat16"), (8, 1024, 96), MANY, ["dequantize"]),
        (("nvfp4", "nvfp4"), (1024, 1000, 96), MANY, ["dequantize"] * 2),
    ],
    ids=case_id,
)
def test_lowering_and_explain_agree(on_cpu, kinds, shape, kernel, calls):
    problem = Problem.drawn(kinds, shape)
    program = lowered(problem.call, *problem.arrays)
    assert (problem.explain().kernel, handlers(program)) == (kernel, calls)
    assert kernel == MANY or "stablehlo.transpose" not in program.as_text()


def test_conversions_are_one_call_each(on_cpu):
    assert handlers(lowered(round_trip, families.gaussian((64, 8)))) == ["quantize", "dequantize"]


@pytest.mark.parametrize("format", oracle.FORMATS)
def test_every_remainder_of_tokens_rows_and_k(on_cpu, format):
    """K ends inside a chunk, at a K block, at a span and past one. Either side holds weights."""
    shapes = [(1, 49, 1031), (1, 5, 64), (2, 53, 513), (3, 7, 7), (5, 97, 576), (65, 70, 512)]
    shapes += [(n, m, k) for m, n, k in shapes[::5]]
    problems = [
        Problem.drawn(
            ("float32", format) if m < n else (format, "float16"), (2, m, n, k), "positive"
        )
        for m, n, k in shapes
    ]
    with debug.pin_kernel(FEW):
        results = jax.jit(lambda arrays: [problems[0].call(*each) for each in arrays])(
            [problem.arrays for problem in problems]
        )
    assert_none(
        {
            shape: violation(out, problem.reference, HIGHEST)
            for shape, problem, out in zip(shapes, problems, results, strict=True)
        }
    )


@pytest.mark.parametrize("format", ["mxfp4", "mxfp8"])
def test_one_token_keeps_small_terms_at_long_k(on_cpu, format):
    problem = Problem.drawn(("float32", format), (1, 64, 65536), "swamped", precision="highest")
    assert problem.violation(problem.run(FEW)) is None


@pytest.mark.parametrize("format", ["mxfp8", "nvfp4_16x16", "fp8_128x128", "fp8_row", "fp8_tensor"])
@pytest.mark.parametrize("axis", [-1, -2])
def test_conversions_across_tiles(on_cpu, format, axis):
    x = families.varied((2, 141, 2083))
    q = jaxmma.quantize(oracle.swap(x, axis), format, axis, implementation="native")
    expected = oracle.quantize(x, format)
    oracle.assert_same_bits(q, expected)
    values = oracle.swap(np.asarray(jaxmma.dequantize(q, implementation="native")), axis)
    oracle.assert_same_values(values, expected.values(), signed_zeros=False)


def test_xla_keeps_its_own_handling_of_subnormals(on_cpu):
    """The handlers turn subnormals on for their own work, on threads that XLA goes on to use."""
    x = np.ldexp(families.gaussian((256, 512)), -100)
    shrink = jax.jit(lambda values: values * 2.0**-35)
    together = jax.jit(lambda x: shrink(round_trip(x, "native")))
    expected = shrink(round_trip(x, "native"))
    assert not np.any(expected)
    for _ in range(5):
        np.testing.assert_array_equal(together(x), expected)


DIGEST = """
import hashlib, pathlib, jax, numpy as np, jaxmma
x = np.random.default_rng(0).standard_normal((2100, 800), np.float32)

@jax.jit
def results(x):
    w = jaxmma.quantize(x, "nvfp4", 0, key=jax.random.key(0), implementation="native")
    rows = jaxmma.quantize(x, "fp8_row", implementation="native")
    return w, rows, [jaxmma.scaled_dot(x.T[:m], w, implementation="native") for m in (1, 9, 800)]

leaves = jax.tree.leaves(jax.device_get(results(x)))
print(hashlib.sha256(b"".join(leaf.tobytes() for leaf in leaves)).hexdigest())
names = [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
print(sum("XLAEigen" in name for name in names))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="counts the threads in /proc")
def test_the_number_of_threads_changes_no_bit(on_cpu):
    def run(threads):
        result = subprocess.run(
            [sys.executable, "-c", DIGEST],
            cwd=pathlib.Path(jaxmma.__file__).parents[1],
            env=os.environ | {"JAX_PLATFORMS": "cpu", "PJRT_NPROC": str(threads), "XLA_FLAGS": ""},
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stderr
        return result.stdout.split()

    (one, few), (other, many) = run(1), run(7)
    assert int(few) < int(many)
    assert one == other


@pytest.fixture
def load(monkeypatch):
    """Loads a stand-in for the module, and returns the library and what it registered."""

    def load(jaxlib="0.10.2", switch="", built=True):
        sets = {"wide": {"jaxmma_example": "fast"}, "portable": {"jaxmma_example": "slow"}}
        module = types.SimpleNamespace(jaxlib_version=jaxlib, handlers=lambda: sets)
        monkeypatch.setitem(sys.modules, "jaxmma._cpu", module if built else None)
        monkeypatch.setenv(library.SWITCH, switch)
        with mock.patch.object(jax.ffi, "register_ffi_target") as register:
            monkeypatch.setattr(library, "LIBRARY", library.load())
        return library.LIBRARY, register.call_args_list

    return load


@pytest.mark.parametrize(
    ("switch", "chosen", "handler"), [("", "wide", "fast"), ("portable", "portable", "slow")]
)
def test_one_instruction_set_is_registered(load, switch, chosen, handler):
    loaded, registered = load(switch=switch)
    assert loaded.instructions == chosen
    assert registered == [mock.call("jaxmma_example", handler, platform="cpu")]


def test_the_switch_refuses_instructions_that_the_processor_lacks(load):
    with pytest.raises(ValueError, match="only wide, portable"):
        load(switch="avx2")


def assert_takes_xla(reason):
    x = families.gaussian((64, 8))
    problem = Problem.drawn(("float32", "mxfp4"), (1, 8, 64))
    for function, args in ((round_trip, [x]), (problem.call, problem.arrays)):
        assert handlers(lowered(function, *args)) == []
        with pytest.raises(ValueError, match=reason):
            lowered(functools.partial(function, implementation="native"), *args)


@pytest.mark.filterwarnings("error")
def test_a_missing_module_means_xla(load):
    assert load(built=False) == (library.Library(), [])
    assert_takes_xla("no CPU kernels")


def test_a_module_newer_than_jaxlib_is_not_registered(load):
    with pytest.warns(RuntimeWarning, match="upgrade jaxlib"):
        _, registered = load(jaxlib="0.100.0")
    assert registered == []
    assert_takes_xla("upgrade jaxlib")
