"""On a GPU that the suite has never run on, a kernel must first find a known answer."""

import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import epilogues
import jaxmma
import machine
from jaxmma import Format
from jaxmma._src.backends import native_quantize, planner
from jaxmma._src.backends import target as targets
from jaxmma._src.backends.cuda import library, quantize_hidden
from jaxmma._src.backends.kernel import Fusion, Kernel
from jaxmma._src.backends.target import Target, default_target
from jaxmma._src.backends.verify import first_use
from jaxmma._src.backends.verify.conversion_cases import GATES, Dequantize, Quantize, QuantizeHidden
from jaxmma._src.backends.verify.known_answer import Case
from jaxmma._src.backends.xla.dot import xla_dot
from jaxmma._src.backends.xla.epilogue import apply_epilogue
from jaxmma._src.backends.xla.quantize import xla_dequantize, xla_quantize
from jaxmma._src.backends.xla.tile_loop import loop_over_tiles
from jaxmma._src.core.epilogue import ACTIVATIONS, Epilogue
from jaxmma._src.core.groups import Groups
from jaxmma._src.core.hadamard import Hadamard
from jaxmma._src.core.hidden import Hidden
from jaxmma._src.core.product import QuantizeSpec
from jaxmma._src.mesh.layout import UNKNOWN
from jaxmma._src.primitives.both_axes import quantize_both_axes
from jaxmma._src.primitives.quantize_hidden import bind_quantize_hidden
from problems import Problem, assert_none, case_id

SHAPE = (8, 16, 64)
MX = ("mxfp8", "mxfp8")
no_warning = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture(autouse=True)
def fresh_process(monkeypatch):
    monkeypatch.setattr(first_use, "_verdicts", {})


def sound(product):
    return xla_dot(product, "cpu")


def wrong_scale_lane(product):
    lhs = dataclasses.replace(product.lhs, scales=jnp.roll(product.lhs.scales, 1, axis=2))
    return dataclasses.replace(product, lhs=lhs)


def short_accumulator(product):
    """Truncates to 13 bits after each 32 of K, as Hopper's FP8 instruction would."""
    steps = (x.block_values().reshape(*x.shape[:2], -1, 32) for x in product.operands)

    def add(total, term):
        return ((total + term).view(jnp.int32) & -(2**10)).view(jnp.float32), None

    terms = jnp.einsum("bmsk,bnsk->sbmn", *steps, precision="highest")
    return jax.lax.scan(add, jnp.zeros(product.shape), terms)[0]


def raises(product):
    raise RuntimeError("no kernel image")


FAULTS = {
    "wrong scale lane": lambda product: sound(wrong_scale_lane(product)),
    "one wrong output": lambda product: sound(product).at[0, -1, -1].set(0),
    "loses NaN": lambda product: jnp.nan_to_num(sound(product)),
    "short accumulator": short_accumulator,
    "raises": raises,
}


def kernel(name, multiply, **options):
    def run(product, variant):
        return multiply(product)

    return Kernel(name, "is for a test", lambda target: None, run, **options)


def untested_gpu():
    return Target("cuda", 100, device=jax.devices("cpu")[0])


@pytest.fixture
def table(monkeypatch):
    """A function that makes every product choose among some kernels, for an untested GPU."""
    choose = planner.choose

    def use(*kernels):
        monkeypatch.setattr(planner, "KERNELS", {kernel.name: kernel for kernel in kernels})
        monkeypatch.setattr(planner, "choose", lambda p, target, i: choose(p, untested_gpu(), i))

    return use


def run_afresh(problem):
    return jax.jit(lambda *arrays: problem.call(*arrays))(*problem.arrays)


def test_a_wrong_kernel_gives_one_warning_and_a_right_result(table):
    table(kernel("fast", FAULTS["wrong scale lane"]), kernel("portable", sound))
    problems = [Problem.drawn(MX, shape) for shape in (SHAPE, (3, 40, 96))]
    with pytest.warns(RuntimeWarning, match="not use fast .* on sm_100: .* are wrong") as caught:
        assert_none({i: p.violation(run_afresh(p)) for i, p in enumerate(problems)})
    assert len(caught) == 1
    chosen = problems[0].explain()
    assert chosen.kernel == "portable"
    assert "not fast: it failed its first-use check" in str(chosen)


@pytest.mark.parametrize("fault", FAULTS)
def test_faults_are_found(fault):
    product = Problem.drawn(MX, SHAPE).product()
    expected = "no kernel image" if fault == "raises" else "outputs are wrong"
    with pytest.warns(RuntimeWarning, match=expected):
        assert expected in first_use.failure(kernel("", FAULTS[fault]), product, (), untested_gpu())


PAIRS = [
    (("mxfp6_e2m3", "mxfp8_e5m2"), "bfloat16", None),
    (("nvfp4", "nvfp4_16x16"), "float16", None),
    (("fp8_1x128", "fp8_128x128"), "float32", None),
    (("fp8_row", "fp8_tensor"), "float32", None),
    (("bfloat16", "mxfp4"), "float32", None),
    (("float32", "fp8_1x128"), "float32", "highest"),
]


@no_warning
@pytest.mark.parametrize(("kinds", "dtype", "precision"), PAIRS, ids=case_id)
def test_a_sound_kernel_passes(kinds, dtype, precision):
    product = Problem.drawn(kinds, (2, *SHAPE), dtype=dtype, precision=precision).product()
    assert first_use.failure(kernel("", sound), product, (), untested_gpu()) is None


def grouped_product(kinds, rows, contracted):
    """A product of three groups, of which only the shapes and encodings count."""
    dense = Problem.drawn(kinds, (3, rows, 72, 512)).product()

    def one_matrix(operand):
        def first(x):
            return jax.ShapeDtypeStruct((1, *x.shape[1:]), x.dtype)

        one = jax.tree.map(first, operand)
        return dataclasses.replace(one, post_scale=operand.post_scale) if contracted else one

    groups = Groups(np.zeros(3, np.int32), 200 if contracted else rows, contracted)
    rhs = one_matrix(dense.rhs) if contracted else dense.rhs
    return dataclasses.replace(dense, lhs=one_matrix(dense.lhs), rhs=rhs, groups=groups)


@pytest.mark.parametrize("contracted", [False, True])
def test_a_ragged_product_is_checked_with_groups(contracted):
    def by_strips(product):
        return loop_over_tiles(product, sound)

    def swaps_sizes(product):
        groups = dataclasses.replace(product.groups, sizes=product.groups.sizes[::-1])
        return by_strips(dataclasses.replace(product, groups=groups))

    product = grouped_product(("nvfp4", "nvfp4"), 8, contracted)
    assert first_use.failure(kernel("sound", by_strips), product, (), untested_gpu()) is None
    with pytest.warns(RuntimeWarning, match="outputs are wrong"):
        assert first_use.failure(kernel("wrong", swaps_sizes), product, (), untested_gpu())


def with_epilogue(product):
    return dataclasses.replace(product, epilogue=Epilogue(activation="relu"))


@pytest.mark.parametrize(
    ("grouped", "lost"),
    [(False, "biases"), (False, "activation"), (False, "residual"), (True, "biases")],
)
def test_a_fused_layer_is_checked_with_an_epilogue(grouped, lost):
    def multiply(product):
        return loop_over_tiles(product, sound) if grouped else sound(product)

    def fusing(name, **changes):
        def run(product, variant):
            epilogue = dataclasses.replace(product.epilogue, **changes)
            sums = [multiply(product.parts(jnp.float32)[0])]
            return apply_epilogue(epilogue, product.groups, sums, product.dtype)

        return kernel(name, multiply, fusion=Fusion(lambda product: True, run))

    simple = grouped_product(MX, 8, False) if grouped else Problem.drawn(MX, SHAPE).product()
    layer, wrong = with_epilogue(simple), fusing("", **{lost: getattr(Epilogue(), lost)})
    with pytest.warns(RuntimeWarning, match="in a layer .* outputs are wrong"):
        assert first_use.failure(wrong, layer, (), untested_gpu())
    assert first_use.failure(wrong, simple, (), untested_gpu()) is None
    if lost == "biases":
        assert first_use.failure(fusing("sound"), layer, (), untested_gpu()) is None


def test_each_encoding_and_variant_is_checked_once():
    seen = []

    def run(product, variant):
        seen.append((repr(product.lhs.element), str(product.dtype), product.k > 16384, variant))
        return sound(product)

    spy = Kernel("", "", lambda target: None, run, variants=lambda product: [(1,), (2,)])
    for kinds, shape, dtype, variant in [
        (MX, SHAPE, "float32", (1,)),
        (MX, (5, 33, 4096), "float32", (1,)),
        (MX, SHAPE, "float32", (8,)),
        (MX, SHAPE, "bfloat16", (1,)),
        (MX, (1, 1, 20000), "float32", (1,)),
        (("mxfp4", "mxfp8"), SHAPE, "float32", (1,)),
    ]:
        product = Problem.drawn(kinds, shape, dtype=dtype).product()
        assert first_use.failure(spy, product, variant, untested_gpu()) is None
    assert seen == [
        ("e4m3", "float32", False, (1,)),
        ("e4m3", "float32", False, (2,)),
        ("e4m3", "bfloat16", False, (1,)),
        ("e4m3", "float32", True, (1,)),
        ("e2m1", "float32", False, (1,)),
    ]


@pytest.mark.parametrize(("m", "n"), [(3, 2), (2, 3), (40, 30), (8, 9), (900, 800), (70, 70)])
def test_the_small_product_keeps_the_larger_operand_and_few_tokens(m, n):
    case = Case.like(Problem.drawn(MX, (m, n, 32)).product())
    rows = case.lhs.rows, case.rhs.rows
    assert (rows[0] > rows[1], min(rows) <= 8) == (m > n, min(m, n) <= 8)


def test_a_fault_in_a_blocks_later_tiles_is_found():
    def wrong_later(product):
        return sound(product).at[4:].set(0)

    product = Problem.drawn(("nvfp4", "nvfp4"), SHAPE).product()
    target = dataclasses.replace(untested_gpu(), sms=6)
    right, wrong = (kernel(f.__name__, f, recycles_tiles=True) for f in (sound, wrong_later))
    assert first_use.failure(right, product, (), target) is None
    with pytest.warns(RuntimeWarning, match="outputs are wrong"):
        assert first_use.failure(wrong, product, (), target)
    assert planner.KERNELS["sm100_block_scaled"].recycles_tiles


@pytest.mark.parametrize("contracted", [False, True])
def test_a_fault_after_an_empty_group_is_found(contracted):
    def right(product):
        assert not contracted or product.k == product.groups.padded_rows
        return loop_over_tiles(product, sound)

    def stops_there(product):
        sizes = product.groups.sizes
        groups = dataclasses.replace(product.groups, sizes=sizes * jnp.cumprod(sizes > 0))
        return right(dataclasses.replace(product, groups=groups))

    product = grouped_product(("nvfp4", "nvfp4"), 8, contracted)
    target = dataclasses.replace(untested_gpu(), sms=2)
    good, wrong = (kernel(f.__name__, f, recycles_tiles=True) for f in (right, stops_there))
    assert first_use.failure(good, product, (), target) is None
    with pytest.warns(RuntimeWarning, match="outputs are wrong"):
        assert first_use.failure(wrong, product, (), target)


def test_a_lack_of_memory_is_no_lasting_verdict():
    errors = [RuntimeError("RESOURCE_EXHAUSTED: out of memory")]

    def short_of_memory(product):
        if errors:
            raise errors.pop()
        return sound(product)

    arguments = kernel("", short_of_memory), Problem.drawn(MX, SHAPE).product(), (), untested_gpu()
    with pytest.warns(RuntimeWarning, match="out of memory"):
        assert first_use.failure(*arguments)
    assert first_use.failure(*arguments) is None


def test_threads_share_one_check():
    calls, together = [], threading.Barrier(4)
    counted = kernel("", lambda product: calls.append(product) or raises(product))
    product = Problem.drawn(MX, SHAPE).product()

    def use(_):
        together.wait()
        return first_use.failure(counted, product, (), untested_gpu())

    with pytest.warns(RuntimeWarning) as caught, ThreadPoolExecutor(4) as pool:
        verdicts = set(pool.map(use, range(4)))
    assert (len(calls), len(caught), len(verdicts)) == (1, 1, 1)
    assert None not in verdicts


@no_warning
def test_the_callers_context_does_not_reach_it(table):
    table(kernel("fast", sound))
    problem = Problem.drawn(MX, SHAPE)
    mesh = jax.make_mesh((1,), ("x",))
    sharded = jax.shard_map(problem.call, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())
    with jax.set_mesh(mesh), jax.debug_nans(True):
        assert_none({"": problem.violation(jax.jit(sharded)(*problem.arrays))})
    assert [verdict.result() for verdict in first_use._verdicts.values()] == [None]


@no_warning
def test_hopper_and_abstract_devices_are_not_checked(pretend_gpu):
    product, broken = Problem.drawn(MX, SHAPE).product(), kernel("", raises)
    hopper = dataclasses.replace(untested_gpu(), capability=90)
    assert first_use.failure(broken, product, (), hopper) is None
    pretend_gpu("sm_130")
    assert default_target().capability == 130
    assert first_use.failure(broken, product, (), default_target()) is None


def quantize_case(format, axis, dtype, stochastic=False, given=False):
    return Quantize(
        (QuantizeSpec(Format.named(format), axis),), jnp.dtype(dtype), stochastic, given
    )


def dequantize_case(format, axis, dtype):
    return Dequantize(QuantizeSpec(Format.named(format), axis), jnp.dtype(dtype))


def assert_passes(case):
    """On the default device, a CPU or a GPU."""
    target = Target("cuda", 100, device=jax.devices()[0])
    assert first_use.conversion_failure(case, target) is None
    assert len(first_use._verdicts) == 1


@pytest.mark.native
@pytest.mark.parametrize(
    "case",
    [
        quantize_case("mxfp6_e3m2", -2, "float16"),
        quantize_case("nvfp4", -1, "bfloat16", stochastic=True),
        quantize_case("nvfp4_16x16", -2, "float32", given=True),
        quantize_case("fp8_tensor", -1, "float32"),
        dequantize_case("mxfp8_e5m2", -1, "bfloat16"),
        dequantize_case("nvfp4_16x16", -2, "float32"),
        dequantize_case("fp8_row", -2, "float16"),
    ],
    ids=str,
)
def test_sound_conversions_pass(case):
    assert_passes(case)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("format", "hadamard", "stochastic"),
    [
        ("fp8_128x128", None, False),
        ("nvfp4", Hadamard(16, 4), True),
        ("mxfp4", Hadamard(32, 8), False),
    ],
    ids=case_id,
)
def test_this_gpus_quantizer_of_both_axes_passes(format, hadamard, stochastic):
    named = Format.named(format)
    specs = QuantizeSpec(named, -1), QuantizeSpec(named, -2, hadamard=hadamard)
    assert_passes(Quantize(specs, jnp.dtype("bfloat16"), stochastic, both_axes=True))


def along_both_axes(*formats):
    named = zip(map(Format.named, formats), (-1, -2), strict=True)
    return tuple(QuantizeSpec(format, axis) for format, axis in named)


@pytest.mark.gpu
@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize(
    ("activation", "formats"),
    [
        ("silu", MX),
        ("gelu", ("fp8_1x128", "fp8_128x128")),
        ("silu", ("mxfp4", "mxfp4")),
        ("relu2", MX),
    ],
    ids=case_id,
)
def test_this_gpus_quantizer_of_hidden_layers_passes(activation, formats, backward):
    assert_passes(QuantizeHidden(along_both_axes(*formats), activation, backward))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_no_gate_of_the_check_is_near_a_tie(activation):
    activate, gates, step = epilogues.ACTIVATIONS[activation], np.float64(GATES), 1e-6
    slopes = (activate(gates + step) - activate(gates - step)) / (2 * step)
    steps_of_bfloat16 = np.frexp([activate(gates), slopes])[0] * 2**8
    assert np.abs(steps_of_bfloat16 % 1 - 0.5).min() > 0.1


@pytest.fixture
def lowering_for_untested_gpu(monkeypatch):
    monkeypatch.setattr(library, "LIBRARY", library.Library(("100",)))
    monkeypatch.setattr(targets, "_find", lambda *_: untested_gpu())


def hidden_by_xla(hidden, groups, specs):
    arrays = jax.lax.optimization_barrier(hidden.values())
    return [leaf for spec in specs for x in arrays for leaf in xla_quantize(x, None, None, spec)]


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
def test_a_quantizer_of_hidden_layers_gives_way_where_it_is_wrong(
    lowering_for_untested_gpu, monkeypatch, backward
):
    handler = quantize_hidden.quantize_hidden

    def confuses_gelu(hidden, groups, specs):
        """XLA stands in during the check, which has its own thread. It errs in one direction."""
        if threading.current_thread() is caller:
            return handler(hidden, groups, specs)
        if hidden.activation == "gelu" and (hidden.cotangent is not None) == backward:
            hidden = dataclasses.replace(hidden, activation="silu")
        return hidden_by_xla(hidden, groups, specs)

    def handlers(activation, backward):
        def quantize(x):
            hidden = Hidden(x, x, activation, x if backward else None)
            return bind_quantize_hidden(hidden, along_both_axes(*MX), None, UNKNOWN, None)

        x = jax.ShapeDtypeStruct((1, 64, 64), jnp.bfloat16)
        return set(machine.handlers(machine.lower_for_cuda(quantize, x)))

    caller = threading.current_thread()
    monkeypatch.setattr(quantize_hidden, "quantize_hidden", confuses_gelu)
    monkeypatch.setattr(Quantize, "results", lambda case, x, *_: ([x], [x]))  # That one passes.
    with pytest.warns(RuntimeWarning, match="hidden layer with gelu .* differ") as caught:
        assert handlers("gelu", backward) == {"quantize_both_axes"}
        assert handlers("gelu", not backward) == handlers("silu", backward) == {"quantize_hidden"}
    assert len(caught) == 1


@pytest.fixture
def faulty_handlers(lowering_for_untested_gpu, monkeypatch):
    """An untested GPU, each of whose conversions is XLA's with one wrong output."""

    def spoiled(x):
        return x.at[0, -1, 0].set(x[0, -1, 0] + 2)

    def quantize(x, tensor_scale, seed, spec):
        data, *scales = xla_quantize(x, tensor_scale, seed, spec)
        return [spoiled(data), *scales]

    def both_axes(x, seeds, specs):
        return [leaf for spec in specs for leaf in quantize(x, None, None, spec)]

    monkeypatch.setattr(native_quantize, "native_quantize", quantize)
    monkeypatch.setattr(native_quantize, "native_quantize_both_axes", both_axes)
    monkeypatch.setattr(
        native_quantize, "native_dequantize", lambda q, dtype: spoiled(xla_dequantize(q, dtype))
    )


@pytest.mark.parametrize(
    ("operation", "kernels"), [("quantize", 1), ("dequantize", 1), ("both", 3)]
)
def test_a_wrong_conversion_gives_way_to_xla(faulty_handlers, operation, kernels):
    specs = along_both_axes("mxfp4", "mxfp4")
    x = jax.ShapeDtypeStruct((1, 64, 64), jnp.float32)
    q = jax.eval_shape(lambda x: jaxmma.quantize(x, "mxfp4"), x)
    convert = {
        "quantize": lambda x, q, i: jaxmma.quantize(x, "mxfp4", implementation=i),
        "dequantize": lambda x, q, i: jaxmma.dequantize(q, implementation=i),
        "both": lambda x, q, i: quantize_both_axes(x, specs, None, i),
    }[operation]
    with pytest.warns(RuntimeWarning, match="quantize kernel .* on sm_100: .* differ") as caught:
        assert not machine.handlers(machine.lower_for_cuda(lambda *a: convert(*a, None), x, q))
    assert len(caught) == kernels  # The one for both axes gives way to the ordinary one first.
    with pytest.raises(ValueError, match="failed its first-use check"):
        machine.lower_for_cuda(lambda *a: convert(*a, "native"), x, q)


@pytest.fixture
def distrusted_gpu(monkeypatch):
    monkeypatch.setattr(first_use, "TESTED_CAPABILITIES", ())


def check_every_kernel(product):
    target = default_target()
    kernels = (planner.KERNELS[name] for name in machine.kernels() if name != planner.XLA)
    kernels = [k for k in kernels if (k.grouped or not product.groups) and not k.refusal(product)]
    layer = with_epilogue(product)  # Where a kernel can fuse it, both of its entries are checked.
    for native in kernels:
        assert first_use.failure(native, layer, native.choose(product, target), target) is None
    assert len(first_use._verdicts) >= len(kernels) > 0


@pytest.mark.gpu
@no_warning
@pytest.mark.parametrize(
    ("kinds", "dtype", "precision", "shape"),
    [
        *((*pair, (2, 72, 72, 128)) for pair in PAIRS),
        (("mxfp8", "mxfp4"), "float32", None, (8, 72, 20000)),
    ],
    ids=case_id,
)
def test_this_gpus_kernels_pass(distrusted_gpu, kinds, dtype, precision, shape):
    problem = Problem.drawn(kinds, shape, dtype=dtype, precision=precision)
    check_every_kernel(problem.product())


@pytest.mark.gpu
@no_warning
@pytest.mark.parametrize(
    ("kinds", "rows", "contracted"),
    [
        (("bfloat16", "mxfp4"), 8, False),
        (("nvfp4", "nvfp4"), 72, False),
        (("fp8_1x128", "fp8_128x128"), 72, False),
        (MX, 72, True),
        (("fp8_row", "fp8_row"), 72, True),
    ],
    ids=case_id,
)
def test_this_gpus_grouped_kernels_pass(distrusted_gpu, kinds, rows, contracted):
    product = grouped_product(kinds, rows, contracted)
    check_every_kernel(dataclasses.replace(product, dtype=jnp.dtype("bfloat16")))


@pytest.mark.gpu
def test_a_wrong_gpu_kernel_gives_way_to_the_portable_one(distrusted_gpu, monkeypatch):
    problem = Problem.drawn(MX, (264, 264, 256))
    portable = planner.KERNELS["sm80_dequant_gemm"]
    broken = dataclasses.replace(
        portable, name="fast", run=lambda product, v: portable.run(wrong_scale_lane(product), v)
    )
    monkeypatch.setattr(planner, "KERNELS", {"fast": broken, portable.name: portable})
    with pytest.warns(RuntimeWarning, match="not use fast .* outputs are wrong"):
        program = jax.jit(lambda *arrays: problem.call(*arrays)).lower(*problem.arrays)
    assert machine.handlers(program) == ["sm80_dequant_gemm"]
    assert_none({"": problem.violation(np.asarray(program.compile()(*problem.arrays)))})
    assert problem.explain().kernel == "sm80_dequant_gemm"
