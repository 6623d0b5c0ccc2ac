"""A plugin that runs each test under a mesh of one device.

python -m pytest -p tests.meshes --mesh Explicit
"""

import pytest


def pytest_addoption(parser):
    parser.addoption("--mesh", choices=("Explicit", "Auto"), default="Explicit")


@pytest.fixture(autouse=True)
def one_device_mesh(request):
    import jax  # After conftest.py has set XLA's options.

    if "pretend_gpu" in request.fixturenames:  # It enters a mesh of its own.
        yield
        return
    kind = jax.sharding.AxisType[request.config.getoption("mesh")]
    with jax.set_mesh(jax.make_mesh((1,), ("device",), (kind,), devices=jax.devices()[:1])):
        yield
