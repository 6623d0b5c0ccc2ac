"""Finding the devices without a mesh context, the persistent cache, and jax.export."""

import functools
import warnings
from unittest import mock

import jax
import numpy as np
import pytest
from jax import P
from jax.experimental.compilation_cache import compilation_cache

import jaxmma
from jaxmma import diagnostics
from jaxmma._src.backends import build
from jaxmma._src.backends.cpu import library as cpu_library
from jaxmma._src.backends.cuda import library as cuda_library
from jaxmma._src.mesh import internals
from layers import pulled_back
from sharded import Program, assert_identical, assert_same, both_kinds, draw, mesh

ARRAYS = draw((4, 96, 384), (384, 64), (4, 96, 64))
SPECS = P("data"), P("data", "model"), P("data", None, "model")
MOVES = {("all-gather", "u8"), ("reduce-scatter", "f32"), ("all-reduce", "f32")}


def step(x, w, dy):
    y, dx, dw = pulled_back(functools.partial(jaxmma.scaled_dot, recipe="mxfp8"), x, w, dy)
    return dx, dw, y


def on(grid):
    return tuple(jax.NamedSharding(grid, spec) for spec in SPECS)


@both_kinds
@pytest.mark.parametrize("given", ["in_shardings", "arrays"])
def test_jit_without_a_mesh_context(given, kind):
    shardings = on(mesh(kind))
    if given == "arrays":
        program = Program(step, *jax.device_put(tuple(ARRAYS), shardings), out_shardings=shardings)
    else:
        program = Program(step, *ARRAYS, in_shardings=shardings, out_shardings=shardings)
    assert_same(program.results, step(*ARRAYS))
    assert program.kinds() == MOVES


@pytest.mark.parametrize("order", [(0, 1, 2, 3, 4, 5), (5, 0, 3, 1, 7, 2)])
def test_six_devices_in_any_order(order):
    arrays = [x[:3] if x.ndim == 3 else x for x in ARRAYS]
    devices = np.array(jax.devices())[list(order)].reshape(2, 3)
    shardings = on(jax.sharding.Mesh(devices, ("model", "data")))
    program = Program(step, *arrays, in_shardings=shardings, out_shardings=shardings)
    assert_same(program.results, step(*arrays))
    assert program.kinds() == MOVES


@pytest.fixture
def cache_hits(tmp_path):
    """A function that compiles afresh, and returns the results and whether the cache had it."""
    settings = {
        "jax_compilation_cache_dir": str(tmp_path),
        "jax_persistent_cache_min_compile_time_secs": 0,
        "jax_remove_custom_partitioning_ptr_from_cache_key": False,
    }
    before, events = {name: getattr(jax.config, name) for name in settings}, []

    def listen(event, **_):
        events.append(event)

    def run(function, *args):
        jax.clear_caches()
        events.clear()
        results = Program(function, *args).results
        return results, "/jax/compilation_cache/cache_hits" in events

    def configure(values):
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    jax.monitoring.register_event_listener(listen)
    configure(settings)
    yield run
    configure(before)
    jax.monitoring.unregister_event_listener(listen)


def test_the_persistent_cache_on_an_explicit_mesh(cache_hits):
    with jax.set_mesh(mesh("Explicit")):
        args = jax.device_put(tuple(ARRAYS), SPECS)
        assert "sdy.sharding_rule" not in jax.jit(step).lower(*args).as_text()
        (first, early), (second, late) = cache_hits(step, *args), cache_hits(step, *args)
    assert (early, late) == (False, True)
    assert_identical(first, second)


def test_the_persistent_cache_tells_calls_apart_on_an_auto_mesh(cache_hits):
    jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
    x = jax.device_put(ARRAYS[1], on(mesh("Auto"))[1])
    hits = []
    for rounding in ("up", "floor", "up"):
        quantize = functools.partial(jaxmma.quantize, format="mxfp8", scale_rounding=rounding)
        q, hit = cache_hits(quantize, x)
        assert_identical(q, quantize(ARRAYS[1]))
        hits.append(hit)
    assert hits == [False, False, True]


def test_the_persistent_cache_tells_builds_apart_on_an_auto_mesh(cache_hits, on_cpu):
    jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
    x = jax.device_put(ARRAYS[1], on(mesh("Auto"))[1])
    quantize = functools.partial(jaxmma.quantize, format="mxfp8")
    others = [
        mock.patch.object(cpu_library, "LIBRARY", cpu_library.Library()),
        mock.patch.object(cuda_library, "LIBRARY", cuda_library.Library(("86",))),
        mock.patch.object(build, "_source_hash", lambda: "another commit"),
    ]
    hits = []
    for other in others:
        with other:
            hits.append(cache_hits(quantize, x)[1])
    hits += [cache_hits(quantize, x)[1] for _ in range(2)]
    assert hits == [False, False, False, False, True]


def test_without_a_private_name_only_auto_axes_are_slower(monkeypatch):
    name = "ShardingContext"
    monkeypatch.setitem(internals._FOR_AUTO_AXES, name, f"jax._src.moved:{name}")
    jax.clear_caches()
    programs = {}
    for kind, expectation in (
        ("Explicit", warnings.catch_warnings(action="error", category=jaxmma.SlowPathWarning)),
        ("Auto", pytest.warns(jaxmma.SlowPathWarning, match=f"has no .*{name}.*Explicit axes")),
    ):
        with jax.set_mesh(mesh(kind)), expectation:
            args = jax.device_put(tuple(ARRAYS), SPECS)
            programs[kind] = Program(step, *args, out_shardings=SPECS)
        assert_same(programs[kind].results, step(*ARRAYS))
    assert programs["Explicit"].kinds() == MOVES
    jax.clear_caches()


def quantize_each(*arrays):
    return [jaxmma.quantize(x, "mxfp8") for x in arrays]


@pytest.mark.parametrize("is_stable", [False, True])
def test_calls_that_are_split_alike_are_partitioned_once(cache_hits, is_stable):
    jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", is_stable)
    specs = [P("data"), P(None, "model")] * 3
    arrays = [ARRAYS[1] * 2**i for i in range(len(specs))]
    placed = jax.device_put(arrays, [jax.NamedSharding(mesh("Auto"), spec) for spec in specs])
    ask = internals.ask_jax_to_partition
    jax.clear_caches()
    with mock.patch.object(internals, "ask_jax_to_partition", wraps=ask) as asked:
        program = Program(quantize_each, *placed)
    assert asked.call_count == 2
    assert program.moves() == []
    assert_identical(program.results, quantize_each(*arrays))


def test_a_stable_key_tells_a_counting_call_from_a_live_one_that_is_not(cache_hits):
    jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
    args = jax.device_put(tuple(ARRAYS), on(mesh("Auto")))
    alive = jax.jit(lambda *args: step(*args)).lower(*args).compile()
    with diagnostics.count_rescues():
        assert_identical(Program(step, *args).results, alive(*args))


def test_without_its_own_partitioner_auto_axes_still_split(monkeypatch):
    monkeypatch.setitem(internals._FOR_PARTITIONER, "partition", "jax._src.moved:partition")
    jax.clear_caches()
    shardings = on(mesh("Auto"))
    program = Program(step, *ARRAYS, in_shardings=shardings, out_shardings=shardings)
    assert_same(program.results, step(*ARRAYS))
    assert program.kinds() == MOVES


@both_kinds
def test_export_round_trip(kind):
    pytest.importorskip("flatbuffers")
    q = jaxmma.quantize(ARRAYS[1], "nvfp4", axis=0)

    def function(q, x, w, dy):
        return jaxmma.scaled_dot(x, q), step(x, w, dy)

    with jax.set_mesh(mesh(kind)):
        args = jax.device_put((q, *ARRAYS), (q.storage_spec(SPECS[1]), *SPECS))
        exported = jax.export.deserialize(jax.export.export(jax.jit(function))(*args).serialize())
        program = Program(exported.call, *args)
    assert exported.nr_devices == 8
    assert_same(program.results, function(q, *ARRAYS))
    assert kind == "Auto" or program.kinds() == MOVES
