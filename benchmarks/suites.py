"""Who races whom, on which shapes."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence

from benchmarks import conversions, cpu, machine, peers, products, ragged, training
from benchmarks.harness import Contender
from jaxmma import Recipe

DENSE_SHAPES = (  # M, N, K
    (4096, 4096, 4096),
    (8192, 8192, 8192),
    (4096, 14336, 4096),
    (4096, 4096, 14336),
    (4096, 7168, 2048),
)
DENSE_PAIRS = (
    ("fp8_1x128", "fp8_128x128"),
    *((f, f) for f in ("fp8_1x128", "fp8_row", "mxfp8", "mxfp6_e2m3", "mxfp4", "nvfp4")),
)

QUANTIZE_SHAPES = ((8192, 8192),)
QUANTIZE_FORMATS = ("mxfp8", "mxfp4", "nvfp4", "fp8_1x128")
AXES = (-1, -2)

DECODE_SHAPES = ((14336, 4096), (28672, 8192))  # N, K
# These run 4-bit weights on few tokens only, and stay out of the geometric mean.
EXTRA_DECODE_SHAPES = ((4096, 14336), (4096, 4096), (5760, 2880))
DECODE_TOKENS = (1, 8, 16, 64, 256, 4096)
FOUR_BIT_FORMATS = ("mxfp4", "nvfp4")
WIDER_FORMAT_TOKENS = {"mxfp6_e2m3": (1, 8), "mxfp8": (1, 16), "fp8_128x128": (1, 16)}
SCAN_FORMAT, SCAN_TOKENS = "mxfp4", 8
_FEW_TOKENS = 16

LAYER_SHAPES = ((8192, 14336, 4096),)  # M, N, K
LAYER_RECIPES = ("mxfp8", "fp8", "nvfp4")
STEP_SHAPES = ((16384, 4096),)  # Tokens, width
STEP_RECIPES = ("mxfp8", "fp8")

RAGGED_SHAPES = ((8, 16384, 4096, 4096), (32, 256, 5760, 2880))  # G, M, N, K
RAGGED_PAIRS = (("fp8_1x128", "fp8_128x128"), ("mxfp8", "mxfp8"))
RAGGED_WEIGHTS = ((None, "mxfp4"),)
RAGGED_RECIPES = ("mxfp8", "fp8")
_MANY_TOKENS_IN_A_GROUP = 256

CPU_SHAPES = ((4096, 4096),)  # N, K
CPU_FORMATS = ("mxfp4", "nvfp4", "mxfp8")
CPU_FEW_TOKENS, CPU_MANY_TOKENS = (1, 8), 512

PEERS = ("lax", "cublaslt", "humming")


@dataclasses.dataclass(frozen=True)
class Selection:
    """The part of the suites to run. With no `formats`, all of them run."""

    formats: Collection[str] = ()
    skipped_peers: Collection[str] = ()
    dense_shapes: Sequence[tuple[int, int, int]] = DENSE_SHAPES
    quantize_shapes: Sequence[tuple[int, int]] = QUANTIZE_SHAPES
    decode_shapes: Sequence[tuple[int, int]] = DECODE_SHAPES + EXTRA_DECODE_SHAPES
    tokens: Sequence[int] = DECODE_TOKENS
    layer_shapes: Sequence[tuple[int, int, int]] = LAYER_SHAPES
    step_shapes: Sequence[tuple[int, int]] = STEP_SHAPES
    ragged_shapes: Sequence[tuple[int, int, int, int]] = RAGGED_SHAPES
    cpu_shapes: Sequence[tuple[int, int]] = CPU_SHAPES

    def wants(self, format: str) -> bool:
        return not self.formats or format in self.formats

    def wants_recipe(self, name: str) -> bool:
        return self.wants(str(Recipe.named(name).activations))


Races = Iterator[tuple[tuple[int, ...], list[Contender]]]  # Each with its shape.


def dense(selection: Selection) -> Races:
    pairs = [pair for pair in DENSE_PAIRS if any(map(selection.wants, pair))]
    for shape in selection.dense_shapes if pairs else ():
        race = [products.bfloat16(shape)]
        if selection.wants("mxfp8") and "lax" not in selection.skipped_peers:
            race.append(products.lax_scaled_dot(shape))
        if "cublaslt" not in selection.skipped_peers and peers.has_cublaslt():
            race.append(peers.cublaslt(shape))
        race += [products.quantized(shape, *pair) for pair in pairs]
        if selection.wants("mxfp8"):
            race.append(products.rescued(shape))
        yield shape, race


def quantize(selection: Selection) -> Races:
    formats = list(filter(selection.wants, QUANTIZE_FORMATS))
    for shape in selection.quantize_shapes if formats else ():
        race = [conversions.copy(shape)]
        if peers.has_torch():
            race.append(peers.copy(shape))
        for operation in (conversions.quantize, conversions.dequantize):
            race += [operation(shape, format, axis) for format in formats for axis in AXES]
        yield shape, race


def decode(selection: Selection) -> Races:
    for n, k in selection.decode_shapes:
        extra = (n, k) in EXTRA_DECODE_SHAPES
        for m in selection.tokens:
            shape = (m, n, k)
            formats = list(filter(selection.wants, _decode_formats(m, extra)))
            race = [products.quantized(shape, None, format) for format in formats]
            if "humming" not in selection.skipped_peers:
                race += [peers.humming(shape, f) for f in formats if peers.has_humming(f)]
            if m == SCAN_TOKENS and SCAN_FORMAT in formats and not extra:
                race += [products.scanned(shape, SCAN_FORMAT, unroll) for unroll in (False, True)]
            if race:
                yield shape, [products.bfloat16(shape), *race]


def _decode_formats(tokens: int, extra: bool) -> Sequence[str]:
    if extra:
        return FOUR_BIT_FORMATS if tokens <= _FEW_TOKENS else ()
    wider = [format for format, counts in WIDER_FORMAT_TOKENS.items() if tokens in counts]
    return [*FOUR_BIT_FORMATS, *wider]


def train(selection: Selection) -> Races:
    def entrants(recipes: Sequence[str]) -> list[str | None]:
        wanted = list(filter(selection.wants_recipe, recipes))
        return [None, *wanted] if wanted else []

    if recipes := entrants(LAYER_RECIPES):
        for layer in selection.layer_shapes:
            yield layer, [training.layer(layer, recipe) for recipe in recipes]
    if recipes := entrants(STEP_RECIPES):
        for step in selection.step_shapes:
            yield step, [training.step(step, recipe) for recipe in recipes]


def _ragged_baselines(selection: Selection, shape: ragged.Shape, trains: bool) -> list[Contender]:
    lax = [] if "lax" in selection.skipped_peers else [ragged.lax_ragged_dot(shape, trains)]
    return [ragged.batched(shape, trains), *lax]


def _has_many_tokens(shape: ragged.Shape) -> bool:
    return shape[1] >= _MANY_TOKENS_IN_A_GROUP * shape[0]


def ragged_products(selection: Selection) -> Races:
    for shape in selection.ragged_shapes:
        pairs = RAGGED_PAIRS if _has_many_tokens(shape) else RAGGED_WEIGHTS
        cases = itertools.product((p for p in pairs if selection.wants(p[1])), (False, True))
        if race := [ragged.quantized(shape, a, b, skewed) for (a, b), skewed in cases]:
            yield shape, _ragged_baselines(selection, shape, trains=False) + race


def ragged_layers(selection: Selection) -> Races:
    for shape in filter(_has_many_tokens, selection.ragged_shapes):
        cases = itertools.product(filter(selection.wants_recipe, RAGGED_RECIPES), (False, True))
        if race := [ragged.layer(shape, *case) for case in cases]:
            yield shape, _ragged_baselines(selection, shape, trains=True) + race


def on_cpu(selection: Selection) -> Races:
    formats = list(filter(selection.wants, CPU_FORMATS))
    for weights in selection.cpu_shapes if formats and machine.on_cpu() else ():
        for m in CPU_FEW_TOKENS:
            shape = (m, *weights)
            race = [cpu.float32(shape), cpu.float32(shape, k_major=True)]
            yield shape, race + [cpu.quantized(shape, format) for format in formats]
        shape = (CPU_MANY_TOKENS, *weights)
        mx = [format for format in formats if format.startswith("mx")]
        if mx and "lax" not in selection.skipped_peers:
            yield (
                shape,
                [make(shape, f) for f in mx for make in (cpu.lax_scaled_dot, cpu.quantized)],
            )
        cases = itertools.product(filter(selection.wants, QUANTIZE_FORMATS), AXES, (False, True))
        yield weights, [cpu.quantize(weights, *case) for case in cases]


SUITES: dict[str, Callable[[Selection], Races]] = {
    "dense": dense,
    "quantize": quantize,
    "decode": decode,
    "train": train,
    "ragged": ragged_products,
    "ragged-train": ragged_layers,
    "cpu": on_cpu,
}
DEFAULT_SUITES = tuple(name for name in SUITES if name != "cpu")
