"""One of two processes, with two CPU devices each. Its arguments are its number and a port.

With a third, "models", it trains whole models in place of one product.
"""

import functools
import sys
from unittest import mock

import jax
import numpy as np
from jax import P
from jaxlib import _jax

import families
import jaxmma
import split_models
from layers import pulled_back


def join(process, port, devices):
    jax.config.update("jax_num_cpu_devices", devices)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, process, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    # By default, the collectives listen wherever the host's name points.
    gloo = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    with mock.patch.object(_jax, "make_gloo_tcp_collectives", side_effect=gloo) as made:
        assert jax.device_count() == 2 * devices
    made.assert_called_once()


def mesh_of(kind):
    types = (jax.sharding.AxisType[kind],) * 2
    return jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("data", "model"), types)


def run(step, mesh, specs, arrays):
    def placed(x, spec):
        return jax.make_array_from_callback(x.shape, jax.NamedSharding(mesh, spec), x.__getitem__)

    with jax.set_mesh(mesh):
        results = step(*jax.tree.map(placed, arrays, specs))
    assert not any(result.is_fully_addressable for result in jax.tree.leaves(results))
    return results


def train(model, kind):
    step, specs = jax.jit(split_models.step(model, kind)), split_models.specs_of(model)
    for arrays, expected in split_models.draws(model):
        split_models.assert_shards_match(run(step, mesh_of(kind), specs, arrays), expected)


def multiply():
    recipe = jaxmma.Recipe("mxfp8", "nvfp4_16x16", "mxfp8")  # Its tensor scale spans processes.
    step = functools.partial(pulled_back, functools.partial(jaxmma.scaled_dot, recipe=recipe))
    arrays = [families.gaussian((64, 64), seed) for seed in range(3)]
    expected = jax.jit(step)(*arrays)

    specs = [P("data"), P("data", "model"), P("data", "model")]
    for kind in ("Explicit", "Auto"):
        results = run(jax.jit(step), mesh_of(kind), specs, arrays)
        split_models.assert_shards_match(results, expected, 1e-5)


if __name__ == "__main__":
    join(*map(int, sys.argv[1:3]), devices=2)
    if sys.argv[3:] == ["models"]:
        train("llama", "Auto")
        train("moe", "Explicit")
    else:
        multiply()
    jax.distributed.shutdown()
