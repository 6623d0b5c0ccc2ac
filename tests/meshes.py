"""A plugin that runs each test under a mesh of one device.

python -m pytest -p tests.meshes --mesh Explicit
"""

import pytest

WITHOUT_A_MESH = {
    "test_an_exported_layer_runs",  # JAX cannot call a symbolic shape under an Explicit mesh.
    "test_it_agrees_with_lax_and_compiles_once_for_all_sizes",  # Nor lax.ragged_dot, in these two.
    "test_blocks_along_the_wrong_axis_warn_and_work",
    "test_agrees_with_lax",  # These two use the CPU beside a GPU.
    "test_native_raises_on_a_cpu_without_kernels",
}


def pytest_addoption(parser):
    parser.addoption("--mesh", choices=("Explicit", "Auto"), default="Explicit")


@pytest.fixture(autouse=True)
def one_device_mesh(request):
    import jax  # After conftest.py has set XLA's options.

    # Pretending enters a mesh of its own.
    if "pretend_gpu" in request.fixturenames or request.node.originalname in WITHOUT_A_MESH:
        yield
        return
    kind = jax.sharding.AxisType[request.config.getoption("mesh")]
    with jax.set_mesh(jax.make_mesh((1,), ("device",), (kind,), devices=jax.devices()[:1])):
        yield
