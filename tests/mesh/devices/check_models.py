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
    draws, specs = split_models.draws(model), split_models.specs_of(model)
    with jax.set_mesh(mesh("Auto" if kind == "Auto" else "Explicit")):
        step = jax.jit(split_models.step(model, kind), out_shardings=(specs[1], *specs[:2]))
        step = step.lower(*jax.device_put(draws[0][0], specs)).compile()
        for arrays, expected in draws:
            split_models.assert_shards_match(step(*jax.device_put(arrays, specs)), expected)
    moves = {each[:2] for each in collectives(step.as_text())}
    assert kind == "Manual" or ("all-gather", "u8") in moves


def test_two_processes():
    assert in_two_processes("two_processes.py", "models") == [0, 0]
