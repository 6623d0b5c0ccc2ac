"""A CUDA kernel that cannot read a new format's blocks leaves it to one that can."""

import jax
import pytest

import jaxmma
from problems import case_id

MX, FP8 = "E8M0", "FLOAT32"


@pytest.mark.parametrize(
    ("gpu", "tokens", "block", "scale", "kernel"),
    [
        ("H100", 2048, (32, 32), MX, "sm90_bf16"),
        ("H100", 8, (32, 32), MX, "sm90_bf16"),
        ("A100", 8, (32, 32), MX, "sm80_dequant_dot"),
        ("B200", 2048, (32, 32), MX, "sm100_block_scaled"),
        ("RTX 5090", 2048, (32, 32), MX, "sm120_mx"),
        ("H100", 2048, (1, 16), MX, "sm90_bf16"),
        ("B200", 2048, (1, 16), MX, "sm80_dequant_dot"),
        ("RTX 5090", 2048, (1, 64), MX, "sm80_dequant_dot"),
        ("H100", 8, (1, 64), FP8, "sm90_dequant_gemm"),
        ("L4", 2048, (64, 64), FP8, "sm80_dequant_dot"),
    ],
    ids=case_id,
)
def test_the_planner_goes_by_the_traits(pretend_gpu, add_format, gpu, tokens, block, scale, kernel):
    pretend_gpu(gpu, ("80", "89", "90a", "100", "120"))
    format = add_format("E4M3", block, scale)

    def quantized(rows):
        x = jax.ShapeDtypeStruct((rows, 4096), "bfloat16")
        return jax.eval_shape(lambda x: jaxmma.quantize(x, format), x)

    assert jaxmma.explain(quantized(tokens), quantized(3072).mT).kernel == kernel
