"""Each kernel accepts what tests/support/duties.py says, and no test idles unnoticed."""

import dataclasses
import functools

import pytest

import duties
import families
import groups
import machine
import oracle
from jaxmma._src.backends import planner
from problems import PLAIN, Problem, case_id, side

KINDS = (*oracle.FORMATS, *PLAIN)
MX = ("mxfp8", "mxfp8")


@functools.cache
def operand(kind, shape, axis=-1):
    return side(kind, families.gaussian(shape), axis)


def test_every_kernel_has_a_duty():
    assert set(duties.DUTIES) == {planner.XLA, *planner.KERNELS}


def check_duties(lhs, rhs):
    for precision in (None, "highest"):
        x = operand(lhs, (8, 256))
        for problem in (
            Problem(x, operand(rhs, (16, 256)), precision),
            groups.Problem(x, operand(rhs, (2, 256, 16), -2), precision),
        ):
            request = problem.request()
            expected = [name for name in planner.KERNELS if duties.must_serve(name, request)]
            assert problem.kernels(planner.KERNELS) == expected, request


@pytest.mark.parametrize("lhs", KINDS)
def test_kernels_accept_their_duties_and_no_more(lhs):
    for rhs in oracle.FORMATS if lhs in PLAIN else KINDS:
        check_duties(lhs, rhs)


@pytest.mark.parametrize(
    ("element", "block", "scale"),
    [
        ("E4M3", (32, 32), "E8M0"),
        ("E2M1", (32, 32), "E8M0"),
        ("E4M3", (1, 16), "E8M0"),
        ("E4M3", (1, 64), "FLOAT32"),
    ],
    ids=case_id,
)
def test_a_new_format_needs_no_new_duties(add_format, element, block, scale):
    new = add_format(element, block, scale)
    for other in (new, "mxfp4", "nvfp4", "fp8_1x128", "fp8_row", "bfloat16"):
        check_duties(new, other)
        check_duties(other, new)


@pytest.mark.parametrize(
    "problem",
    [Problem.drawn(MX, (8, 8, 64)), groups.Problem.drawn(MX, (2, 8, 8, 64))],
    ids=["dense", "ragged"],
)
def test_a_kernel_that_starts_to_refuse_fails_the_tests(monkeypatch, problem):
    name = "sm90_mx_fold"
    broken = dataclasses.replace(planner.KERNELS[name], refusal=lambda product: "is broken")
    monkeypatch.setitem(planner.KERNELS, name, broken)
    monkeypatch.setattr(machine, "kernels", lambda: (name, planner.XLA))
    with pytest.raises(AssertionError, match=f"{name} must serve .* but it is broken"):
        problem.kernels()


def test_a_check_that_no_kernel_runs_is_not_a_pass(monkeypatch):
    monkeypatch.setattr(machine, "kernels", lambda: ("sm90_fp8",))
    with pytest.raises(pytest.skip.Exception, match="JAXMMA_TEST_KERNELS"):
        Problem.drawn(MX, (8, 8, 64)).check()


@pytest.mark.parametrize(
    ("names", "complaint"),
    [("xla,sm90fp8", "'sm90fp8' is no kernel"), ("sm89_fp8,sm100_block_scaled", "cannot run here")],
)
def test_a_wrong_list_of_kernels_is_an_error(monkeypatch, names, complaint):
    monkeypatch.setenv("JAXMMA_TEST_KERNELS", names)
    with pytest.raises(pytest.UsageError, match=complaint):
        machine.kernels.__wrapped__()
