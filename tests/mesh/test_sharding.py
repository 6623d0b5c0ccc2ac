"""A sample of the checks on several devices, and what sharding leaves alone on one."""

import collections
import functools
import os
import re

import jax
import jax.numpy as jnp
import pytest

import jaxmma
from layers import pulled_back
from processes import DEVICES, exit_codes, in_two_processes, start_on_cpus

SAMPLE = [
    "check_layouts.py::test_training[Explicit-fsdp_column-8]",
    "check_layouts.py::test_training[Explicit-row_to_sequence-4]",
    "check_layouts.py::test_training[Auto-fsdp_row-4]",
    "check_layouts.py::test_stored_weights[mxfp4-fsdp-Auto]",
    "check_conversions.py::test_whole_blocks[fp8_tensor--2-Auto]",
    "check_conversions.py::test_shards_have_their_own_noise_and_replicas_agree[spec0-8-Explicit]",
    "check_joint_gather.py",
    "check_manual.py::test_stages_of_a_pipeline_on_a_2d_mesh[msd-True-Auto]",
    "check_manual.py::test_stages_of_a_pipeline_on_a_2d_mesh[mds-True-Explicit]",
    "check_manual.py::test_cutting_a_partial_block_is_an_error[mxfp4-shape0-spec0-jit-True]",
    "check_transforms.py::test_vmap_over_split_sequences[data]",
    "check_transforms.py::test_vmap_of_shard_map_along_a_named_axis[recipe]",
    "check_transforms.py::test_rescues_are_counted_on_every_device[Auto]",
    "check_transforms.py::test_a_kernel_quantizes_its_shard_only_if_no_scale_spans_two"
    "[nvfp4-m-False-Auto]",
    "check_checkpoints.py",
    "check_autocast.py::test_training[False-Explicit]",
    "check_autocast.py::test_serving_moves_no_weight[True-Auto]",
    "check_autocast.py::test_the_shapes_of_a_quantized_nnx_model[Auto]",
    "check_array_functions.py::test_indexing_and_joining[nvfp4-Explicit]",
    "check_array_functions.py::test_a_rotated_weight_split_by_heads[Explicit]",
    "check_ragged.py::test_the_example",
    "check_ragged.py::test_training[Explicit-experts and fsdp]",
    "check_ragged.py::test_large_experts_stay_where_they_are[Auto]",
    "check_sequences.py::test_only_the_weights_gradient_is_sent[mlp]",
    "check_unreduced.py::test_microbatches_share_one_sum[linear]",
    "check_varying_axes.py",
    "check_programs.py::test_jit_without_a_mesh_context[in_shardings-Auto]",
    "check_programs.py::test_the_persistent_cache_on_an_explicit_mesh",
    "check_programs.py::test_without_a_private_name_only_auto_axes_are_slower",
    "check_programs.py::test_calls_that_are_split_alike_are_partitioned_once[True]",
    "check_programs.py::test_export_round_trip[Explicit]",
]


def test_four_and_eight_devices():
    tests = (DEVICES / name for name in SAMPLE)
    assert exit_codes(start_on_cpus("-m", "pytest", "-q", "-p", "no:cacheprovider", *tests)) == [0]


def test_two_processes():
    assert in_two_processes("two_processes.py") == [0, 0]


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="needs Linux's count of bytes read")
def test_each_process_reads_its_share_of_a_checkpoint(tmp_path):
    assert in_two_processes("two_loaders.py", tmp_path) == [0, 0]


@pytest.mark.parametrize("kind", ["Explicit", "Auto"])
def test_a_mesh_of_one_device_adds_no_work(kind):
    def operations(spec=None):
        shapes = (2, 64, 128), (128, 64), (2, 64, 64)
        args = (jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=spec) for shape in shapes)
        step = functools.partial(pulled_back, functools.partial(jaxmma.scaled_dot, recipe="nvfp4"))
        text = jax.jit(step).lower(*args).as_text()
        return collections.Counter(
            re.findall(r"stablehlo\.(?!mesh)\w+(?: @\w+)?|sdy\.manual", text)
        )

    with jax.set_mesh(None):
        without = operations()
    with jax.set_mesh(jax.make_mesh((1,), ("data",), (jax.sharding.AxisType[kind],))):
        assert operations(jax.P("data")) == without


def test_out_sharding_must_be_a_sharding():
    with pytest.raises(TypeError, match="out_sharding must be a PartitionSpec"):
        jaxmma.scaled_dot(jnp.ones((2, 32)), jnp.ones((32, 2)), recipe="mxfp8", out_sharding=["x"])
