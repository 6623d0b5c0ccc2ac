"""What the common suite does not reach of the portable bfloat16 GEMM."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import groups
import jaxmma
import machine
from ffi_calls import Call
from jaxmma._src.backends import debug
from jaxmma._src.backends.cuda import sm80_bf16
from problems import TIGHT, Problem, assert_none, case_id, violation

KERNEL = sm80_bf16.SM80_BF16
PAIRS = [("bfloat16", "nvfp4"), ("mxfp8", "mxfp6_e2m3"), ("fp8_1x128", "fp8_128x128")]


@pytest.mark.parametrize(("count", "held"), [(8, 8), (9, 5), (256, 8)])
def test_the_experts_workspace_is_bounded(pretend_gpu, count, held):
    pretend_gpu("A100")
    x = jax.ShapeDtypeStruct((256 * count, 4096), jnp.bfloat16)
    w = jax.eval_shape(lambda: jaxmma.quantize(jnp.ones((count, 4096, 4096)), "mxfp4", 1))
    program = machine.lower_for_cuda(jaxmma.ragged_scaled_dot, x, w, np.ones(count, np.int32))
    assert machine.handlers(program) == [f"{KERNEL.name}_grouped"]
    assert f"tensor<0xbf16>, tensor<{held}x4096x4096xbf16>)" in program.as_text()


@pytest.fixture
def room_for_two(monkeypatch):
    """For matrices of 136 x 301, in whole blocks."""
    machine.require_kernel(KERNEL.name)
    monkeypatch.setattr(sm80_bf16, "WORKSPACE_BYTES", 2 * 2 * 136 * 384)
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.gpu
@pytest.mark.memcheck
@pytest.mark.parametrize("kinds", PAIRS, ids=case_id)
def test_matrices_take_turns_in_the_workspace(room_for_two, kinds):
    dense = Problem.drawn(kinds, (5, 140, 136, 301))
    ragged = groups.Problem.drawn(kinds, (5, 400, 136, 301))
    with debug.pin_kernel(KERNEL.name):
        assert Call.recorded(dense.call, *dense.arrays).attributes["held"] == 2
    violations = {"dense": dense.violation(dense.run(KERNEL.name))}
    for name, sizes in groups.awkward_sizes(5, 400).items():
        out = ragged.run(sizes, KERNEL.name)
        violations[name] = groups.by_group(out, ragged.reference(sizes), ragged.bound, sizes)
    assert_none(violations)


@pytest.mark.gpu
@pytest.mark.memcheck
@pytest.mark.parametrize(
    "kinds", [("mxfp4", "nvfp4"), ("fp8_1x128", "fp8_1x128"), PAIRS[2][::-1]], ids=case_id
)
def test_each_tiling_with_groups_along_k(kinds):
    machine.require_kernel(KERNEL.name)
    cases = {
        name: groups.weight_gradient(kinds, sizes, 300, 131, 264)
        for name, sizes in groups.awkward_sizes(4, 300).items()
    }
    violations = {}
    for variant in KERNEL.variants(cases["even"][0]):
        run = jax.jit(functools.partial(KERNEL.run, variant=variant))
        for name, (product, expected) in cases.items():
            for group, pair in enumerate(zip(np.asarray(run(product)), expected, strict=True)):
                violations[f"{variant} {name} {group}"] = violation(*pair, TIGHT)
    assert_none(violations)
