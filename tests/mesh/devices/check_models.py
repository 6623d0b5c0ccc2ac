"""Whole models on eight devices match one device's values and gradients."""

import jax
import pytest

import split_models
from benchmarks.collectives import collectives
from processes import in_two_processes
from sharded import mesh


@pytest.mark.parametrize("kind", ["Explicit", "Auto", "Manual"])
@pytest.mark.parametrize("model", ["llama", "moe"])
def test_a_training_step(model, kind):
    arrays, specs = split_models.arguments(model)
    grid = mesh("Auto" if kind == "Auto" else "Explicit")
    with jax.set_mesh(grid):
        step = jax.jit(split_models.step(kind, specs), out_shardings=(specs[1], specs))
        step = step.lower(*jax.device_put(arrays, specs)).compile()
    split_models.assert_matches_one_device(model, grid, lambda x: step(*jax.device_put(x, specs)))
    moves = {each[:2] for each in collectives(step.as_text())}
    assert kind == "Manual" or ("all-gather", "u8") in moves


def test_two_processes():
    assert in_two_processes("two_processes.py", "models") == [0, 0]
