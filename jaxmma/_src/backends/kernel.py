"""What a product kernel tells the planner."""

import dataclasses
from collections.abc import Callable, Sequence

import jax

from jaxmma._src.backends.target import Target
from jaxmma._src.core.product import Product

Variant = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Fusion:
    """A kernel's entry for a product with an epilogue, siblings or terms.

    Attributes:
      accepts: Whether it can compute one whose `as_one` the kernel does not refuse.
      run: Emits the call for one of the variants, and returns the results.
      variants: Those of the kernel's variants that it has, if not all. With another, the parts
        run one by one.
      choose: The fastest of those, if the kernel's own choice is not to decide.
      slower: Likewise in place of the kernel's own, which sees only `as_one`.
      run_quantizing: As `run` for a gate in bfloat16, whose N is a multiple of 16. It returns
        the codes and the scales of the result in fp8_1x128. Rows of no group stay unwritten.
    """

    accepts: Callable[[Product], bool]
    run: Callable[[Product, Variant], Sequence[jax.Array]]
    variants: Callable[[Product], Sequence[Variant]] | None = None
    choose: Callable[[Product, Target], Variant] | None = None
    slower: Callable[[Product, Target], str | None] | None = None
    run_quantizing: Callable[[Product, Variant], Sequence[jax.Array]] | None = None

    def has_variant(self, product: Product, variant: Variant) -> bool:
        return self.variants is None or variant in self.variants(product)


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One row of the table in `planner.py`. Its functions are given simple products.

    Attributes:
      summary: What it does, for `explain`.
      unavailable: Why it cannot run on a target, or None.
      run: Emits the call for one of the variants.
      refusal: Why it cannot compute a product, or None.
      slower: Why a later kernel computes it faster, or None. A pinned kernel runs all the same.
      variants: The tilings that can compute a product; one empty tuple if there is no choice.
      choose: The fastest of those.
      grouped: Whether it also computes products with `groups`.
      reads_unpadded: Whether it takes a product whose groups divide K unpadded as it is.
      recycles_tiles: Whether its CTAs take several tiles, in a way that has never run on a GPU.
      fusion: How it computes more than a simple product, if it can.
    """

    name: str
    summary: str
    unavailable: Callable[[Target], str | None]
    run: Callable[[Product, Variant], jax.Array]
    refusal: Callable[[Product], str | None] = lambda product: None
    slower: Callable[[Product, Target], str | None] = lambda product, target: None
    variants: Callable[[Product], Sequence[Variant]] = lambda product: [()]
    choose: Callable[[Product, Target], Variant] = lambda product, target: ()
    grouped: bool = False
    reads_unpadded: Callable[[Product], bool] = lambda product: False
    recycles_tiles: bool = False
    fusion: Fusion | None = None

    def fuses(self, product: Product) -> bool:
        """Whether one launch applies a product's epilogue, and serves its siblings or terms."""
        return not product.is_simple and self.fusion is not None and self.fusion.accepts(product)
