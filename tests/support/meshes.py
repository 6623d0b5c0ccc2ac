"""A plugin that runs each test under a mesh of one device.

python -m pytest -p meshes --mesh Explicit
"""

import pytest

WITHOUT_A_MESH = {
    "test_an_exported_layer_runs",  # JAX cannot call a symbolic shape under an Explicit mesh.
    "test_export_of_few_rows_for_any_size_of_expert",
    "test_export_for_any_number_of_rows",
    "test_export_for_any_number_of_tokens",
    "test_under_vmap_and_export",
    "test_it_agrees_with_lax_and_compiles_once_for_all_sizes",  # Nor lax.ragged_dot, in these five.
    "test_ragged_dot",
    "test_products_read_weights_packed[experts]",
    "test_each_expert_has_its_own_tokens_or_none",
    "test_blocks_along_the_wrong_axis_warn_and_work",
    "test_a_shared_input_is_quantized_once_on_a_gpu",  # It compiles for another device.
    "test_agrees_with_lax",  # These use the CPU beside a GPU, as all of test_cpu.py does.
    "test_native_raises_on_a_cpu_without_kernels",
    "test_cpu_products_in_unknown_formats",
}
FILES_WITHOUT_A_MESH = {
    "test_communication.py",
    "test_cpu.py",
    "test_gpu_compiler.py",
    "test_moe_programs.py",
    "test_target.py",
}


def pytest_addoption(parser):
    parser.addoption("--mesh", choices=("Explicit", "Auto"), default="Explicit")


@pytest.fixture(autouse=True)
def one_device_mesh(request):
    import jax  # After conftest.py has set XLA's options.

    names = {request.node.originalname, request.node.name}
    exempt = names & WITHOUT_A_MESH or request.path.name in FILES_WITHOUT_A_MESH
    # Pretending enters a mesh of its own.
    if "pretend_gpu" in request.fixturenames or exempt:
        yield
        return
    kind = jax.sharding.AxisType[request.config.getoption("mesh")]
    with jax.set_mesh(jax.make_mesh((1,), ("device",), (kind,), devices=jax.devices()[:1])):
        yield
