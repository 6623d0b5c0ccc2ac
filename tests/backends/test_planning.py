"""Which kernel runs on which GPU, and with how much memory. None of this needs a GPU."""

import contextlib
import functools
import math
import re

import jax
import jax.numpy as jnp
import pytest

import jaxmma
from abstract import K, M, N, lowered, operands, warns_if_slow
from jaxmma._src.backends import debug
from jaxmma._src.backends.cpu import library as cpu_library
from jaxmma._src.backends.cuda import library
from machine import handlers, lower_for_cuda, products
from problems import case_id

ITEM_SIZES = {"ui8": 1, "i8": 1, "bf16": 2, "f16": 2, "f32": 4, "i32": 4, "ui32": 4}


def round_trip(implementation=None):
    def convert(x):
        q = jaxmma.quantize(x, "nvfp4", 0, implementation=implementation)
        return jaxmma.dequantize(q, x.dtype, implementation=implementation)

    return lower_for_cuda(convert, jax.ShapeDtypeStruct((K, N), jnp.bfloat16))


def tensors(text):
    """The element count and type of each tensor type in some StableHLO."""
    found = re.findall(r"tensor<((?:\d+x)*)(\w+)>", text)
    return [(math.prod(map(int, sizes.split("x")[:-1])), dtype) for sizes, dtype in found]


ROUTES = [
    ("H100", ("fp8_1x128", "fp8_128x128"), None, "sm90_fp8"),
    ("H200", ("fp8_row", "fp8_tensor"), None, "sm90_fp8"),
    ("H100", ("mxfp8", "mxfp8_e5m2"), None, "sm90_mx_fold"),
    ("H100", ("mxfp6_e2m3", "mxfp4"), None, "sm90_mx_fold"),
    ("H100", ("mxfp8", "mxfp8"), "highest", "sm90_bf16"),
    ("H100", ("nvfp4", "nvfp4"), None, "sm90_bf16"),
    ("H100", ("bfloat16", "fp8_128x128"), None, "sm90_bf16"),
    ("H100", ("fp8_1x128", "fp8_128x128"), "highest", "sm90_dequant_gemm"),
    ("A100", ("mxfp8", "mxfp4"), None, "sm80_dequant_dot"),
    ("A40", ("fp8_1x128", "fp8_128x128"), "highest", "sm80_bf16"),
    ("A40", ("float16", "mxfp4"), "highest", "sm80_dequant_gemm"),
]


@pytest.mark.filterwarnings("error::jaxmma.SlowPathWarning")
@pytest.mark.parametrize(("gpu", "kinds", "precision", "kernel"), ROUTES, ids=case_id)
def test_lowering_and_explain_agree(pretend_gpu, gpu, kinds, precision, kernel):
    pretend_gpu(gpu)
    with warns_if_slow(gpu, kernel):
        program = lowered(kinds, precision=precision)
    assert products(program) == [kernel]
    plan = jaxmma.explain(*operands(kinds), precision=precision)
    assert plan.kernel == kernel
    assert str(plan).startswith(kernel)

    text = program.as_text()
    sums = M * N * (kernel == "sm80_dequant_dot")
    assert all(size < M * K // 8 or size == sums for size, type in tensors(text) if type == "f32")
    assert "stablehlo.transpose" not in text, "a weight blocked along K is read in place"


ALL = ("80", "86", "89", "90a", "100", "120")
SM100 = "sm100_block_scaled"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("gpu", "kinds", "precision", "kernel"),
    [
        ("A100-SXM4-80GB", ("nvfp4", "nvfp4"), None, "sm80_dequant_dot"),
        ("L4", ("fp8_1x128", "fp8_128x128"), None, "sm89_fp8"),
        ("L4", ("mxfp8", "mxfp8"), None, "sm80_dequant_dot"),
        ("H100 80GB HBM3", ("mxfp8", "mxfp8"), None, "sm90_mx_fold"),
        ("B200", ("mxfp8", "mxfp8_e5m2"), None, SM100),
        ("B200", ("mxfp4", "mxfp4"), None, SM100),
        ("B200", ("mxfp6_e3m2", "mxfp4"), None, SM100),
        ("GB200", ("fp8_row", "fp8_tensor"), None, SM100),
        ("B300", ("nvfp4", "nvfp4_16x16"), None, SM100),
        ("B200", ("mxfp8", "mxfp8"), "highest", "sm80_bf16"),
        ("B200", ("fp8_1x128", "fp8_128x128"), None, "sm100_fp8"),
        ("B300", ("fp8_128x128", "fp8_1x128"), None, "sm100_fp8"),
        ("B200", ("fp8_1x128", "fp8_1x128"), None, "sm100_fp8"),
        ("B200", ("bfloat16", "nvfp4"), None, "sm80_dequant_dot"),
        ("GeForce RTX 5090", ("nvfp4", "nvfp4"), None, "sm120_fp4"),
        ("GeForce RTX 5090", ("mxfp6_e2m3", "mxfp4"), None, "sm120_mx"),
        ("GeForce RTX 5090", ("fp8_1x128", "fp8_128x128"), None, "sm120_fp8"),
        ("GB10", ("mxfp4", "mxfp4"), None, "sm120_fp4"),
        ("sm_130", ("mxfp8", "mxfp8"), None, "sm80_dequant_dot"),
        ("sm_130", ("fp8_1x128", "fp8_128x128"), None, "sm80_dequant_dot"),
    ],
    ids=case_id,
)
def test_each_gpu_gets_its_kernel_from_a_full_build(pretend_gpu, gpu, kinds, precision, kernel):
    pretend_gpu(gpu, ALL)
    with warns_if_slow(gpu, kernel):
        assert products(lowered(kinds, precision=precision)) == [kernel]
    assert jaxmma.explain(*operands(kinds), precision=precision).kernel == kernel


@pytest.mark.parametrize(
    ("kinds", "copied"),
    [(("nvfp4", "nvfp4"), 0), (("mxfp8", "mxfp8_e5m2"), 0), (("mxfp8", "mxfp4"), N * K)],
    ids=case_id,
)
def test_sm100_copies_only_what_it_widens(pretend_gpu, kinds, copied):
    pretend_gpu("B200", ALL)
    (call,) = (line for line in lowered(kinds).as_text().splitlines() if "@jaxmma_" in line)
    _, *workspace = tensors(call.rpartition("->")[2])
    scales = (M + N) * K // jaxmma.Format.named(kinds[0]).block[1]
    assert sum(size * ITEM_SIZES[dtype] for size, dtype in workspace) == scales + copied


@pytest.mark.parametrize(
    ("gpu", "build", "fix"),
    [
        ("B200", library.Library(("80", "90a")), "JAXMMA_CUDA_ARCHS=100$"),
        ("B300", library.Library(("103",)), None),
        ("B200", library.Library(("80", "103")), "JAXMMA_CUDA_ARCHS=100$"),
        ("L4", library.Library(("80",)), "JAXMMA_CUDA_ARCHS=89$"),
        ("RTX 5090", library.Library(("100",)), "JAXMMA_CUDA_ARCHS=120$"),
        ("B200", library.Library(("100",), has_families=False), None),
        ("B300", library.Library(("100",), has_families=False), "=103 and nvcc 12.9 or later"),
    ],
)
def test_a_build_without_a_gpus_own_kernels_says_so(pretend_gpu, monkeypatch, gpu, build, fix):
    pretend_gpu(gpu)
    monkeypatch.setattr(library, "LIBRARY", build)
    with pytest.warns(jaxmma.SlowPathWarning, match=fix) if fix else contextlib.nullcontext():
        assert products(lowered(("nvfp4", "nvfp4"))) == ["sm80_dequant_dot" if fix else SM100]


@pytest.mark.parametrize("kinds", [route[1] for route in ROUTES[:4]], ids=case_id)
def test_fp8_workspace_is_at_most_a_byte_an_element(pretend_gpu, kinds):
    pretend_gpu()
    (call,) = (line for line in lowered(kinds).as_text().splitlines() if "@jaxmma_" in line)
    output, *workspace = tensors(call.rpartition("->")[2])
    assert output == (M * N, "bf16")
    elements = (M + N) * K
    scales = elements // 32
    assert sum(size * ITEM_SIZES[dtype] for size, dtype in workspace) <= elements + scales


def test_conversions_are_one_call_each(pretend_gpu):
    pretend_gpu("A100")
    program = round_trip()
    assert handlers(program) == ["quantize", "dequantize"]
    assert "stablehlo.transpose" not in program.as_text()
    assert max(size for size, dtype in tensors(program.as_text()) if dtype == "f32") == 1


def test_explain_says_why_not(pretend_gpu):
    pretend_gpu()
    reasons = str(jaxmma.explain(*operands(("mxfp8", "mxfp8")), precision="highest"))
    assert re.search("not sm90_mx_fold: .*highest", reasons)


def test_explain_gives_one_line_to_other_hardware(pretend_gpu):
    pretend_gpu("H100", architectures=("80",))
    lines = str(jaxmma.explain(*operands(("mxfp8", "mxfp8")))).splitlines()
    named = [re.match(r"  not (\w+): ", line) for line in lines]
    assert {match[1][:4] for match in named if match} == {"sm80", "sm90"}
    assert re.fullmatch(r"  not the kernels for other hardware \(\d+\)", lines[-1])


def test_explain_on_a_cpu_names_no_gpu_kernel(on_cpu):
    assert "not sm" not in str(jaxmma.explain(*operands(("mxfp8", "mxfp8"))))


def test_xla_can_be_chosen(pretend_gpu):
    pretend_gpu()
    assert handlers(lowered(("mxfp8", "mxfp8"), implementation="xla")) == []
    assert handlers(round_trip("xla")) == []
    assert jaxmma.explain(*operands(("mxfp8", "mxfp8")), implementation="xla").kernel == "xla"


def test_a_pinned_kernel_runs_or_raises(pretend_gpu):
    pretend_gpu()
    with debug.pin_kernel("sm80_dequant_gemm"):
        assert handlers(lowered(("mxfp8", "mxfp8"))) == ["sm80_dequant_gemm"]
    with debug.pin_kernel("sm90_fp8"):
        with pytest.raises(ValueError, match="not sm90_fp8"):
            lowered(("nvfp4", "nvfp4"))
        with pytest.raises(ValueError, match="not sm90_fp8"):
            jaxmma.explain(*operands(("nvfp4", "nvfp4")))


@pytest.mark.filterwarnings("error::jaxmma.SlowPathWarning")
def test_the_slow_gemm_is_silent_when_it_is_pinned_or_the_product_is_small(pretend_gpu):
    pretend_gpu("A100")
    with debug.pin_kernel("sm80_dequant_gemm"):
        assert handlers(lowered(("mxfp8", "mxfp8"))) == ["sm80_dequant_gemm"]
    x = jax.ShapeDtypeStruct((512, 512), jnp.float32)
    q = jax.eval_shape(lambda x: jaxmma.quantize(x, "mxfp8", 0), x)
    small = lower_for_cuda(functools.partial(jaxmma.scaled_dot, precision="highest"), x, q)
    assert handlers(small) == ["sm80_dequant_gemm"]


def test_hopper_can_plan_as_an_a100_would(pretend_gpu):
    kinds, abstract = ("bfloat16", "mxfp4"), operands(("bfloat16", "mxfp4"))
    pretend_gpu("A100")
    expected = handlers(lowered(kinds)), jaxmma.explain(*abstract).kernel
    pretend_gpu("H100", ("90a",))
    assert handlers(lowered(kinds)) != expected[0]
    with debug.plan_for(80):
        assert (handlers(lowered(kinds)), jaxmma.explain(*abstract).kernel) == expected


def test_a_pinned_tiling_reaches_the_handler(pretend_gpu):
    pretend_gpu()
    for n in (64, 128):
        with debug.pin_kernel("sm90_fp8", (n, 1)):
            text = lowered(("fp8_row", "fp8_row")).as_text()
        assert "cluster = 1 : i32" in text and f"width = {n} : i32" in text


@pytest.mark.filterwarnings("error::jaxmma.SlowPathWarning")
def test_an_old_gpu_takes_xla_silently(pretend_gpu):
    pretend_gpu("V100")
    assert handlers(lowered(("mxfp8", "mxfp8"))) == handlers(round_trip()) == []
    assert jaxmma.explain(*operands(("mxfp8", "mxfp8"))).kernel == "xla"
    for lower in (functools.partial(lowered, ("mxfp8", "mxfp8")), round_trip):
        with pytest.raises(ValueError, match=r"sm_80 or later, not sm_70"):
            lower(implementation="native")


@pytest.mark.parametrize(
    ("gpu", "build", "fix"),
    [
        ("H100", {"architectures": ()}, "JAXMMA_CUDA_ARCHS=90a"),
        ("A100", {"architectures": ("90a",)}, "JAXMMA_CUDA_ARCHS=80"),
        ("H100", {"architectures": (), "failure": "upgrade the driver"}, "upgrade the driver"),
    ],
)
def test_a_gpu_without_kernels_warns_once(pretend_gpu, gpu, build, fix):
    pretend_gpu(gpu, **build)
    with pytest.warns(jaxmma.SlowPathWarning, match=fix) as caught:
        assert handlers(lowered(("mxfp8", "mxfp8"))) == []
    assert len(caught) == 1
    with pytest.warns(jaxmma.SlowPathWarning, match=fix):
        assert handlers(round_trip()) == []
    with pytest.raises(ValueError, match=fix):
        lowered(("mxfp8", "mxfp8"), implementation="native")


def test_native_raises_on_a_cpu_without_kernels(monkeypatch):
    monkeypatch.setattr(cpu_library, "LIBRARY", cpu_library.Library())
    x = jnp.ones((2, 32), device=jax.devices("cpu")[0])
    with pytest.raises(ValueError, match=r"implementation='native'.*no CPU kernels"):
        jaxmma.quantize(x, "mxfp8", implementation="native")


def test_hopper_without_its_own_kernels_says_how_to_get_them(pretend_gpu):
    pretend_gpu("H100", architectures=("80",))
    with pytest.warns(jaxmma.SlowPathWarning, match="JAXMMA_CUDA_ARCHS=90a"):
        assert products(lowered(("mxfp8", "mxfp8"))) == ["sm80_dequant_dot"]
