"""What the rewrite finds out about a function."""

from collections.abc import Hashable
from typing import NamedTuple


class Use(NamedTuple):
    """One equation that reads a weight, or a product that reads none.

    Attributes:
      leaf: The weight's number among the leaves.
      operation: The primitive's name.
      reason: Why a product was left as it was, or a packed weight was decoded.
      shape: A product's M, K and N. The rest of the fields describe products too.
      selected: Whether the filter takes it.
      input: Equal for the products that multiply the same value.
      contracted: The leaf's axes that are K, or None if they could not be traced.
      free: Likewise, for N. Its other axes hold stacked layers or experts.
      formats: Those of the input and the weight, if the product became jaxmma's.
      layer: The `linear` or `mlp` that it is part of, and what is fused into it.
      kernel: Its name, if `explain` asked.
    """

    leaf: int | None
    operation: str
    reason: str | None = None
    shape: tuple[int, int, int] | None = None
    selected: bool = False
    input: Hashable = None
    contracted: tuple[int, ...] | None = None
    free: tuple[int, ...] | None = None
    formats: tuple[str, str] | None = None
    layer: str = ""
    kernel: str | None = None
