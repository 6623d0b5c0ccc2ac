"""scikit-build-core, with the requirements that depend on what is built."""

import os

from scikit_build_core import build
from scikit_build_core.build import (
    build_editable,
    build_sdist,
    build_wheel,
    get_requires_for_build_sdist,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

import toolchain

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]

Settings = dict[str, str | list[str]] | None

# A handler loads in any jaxlib at least as new as its headers, so these are the oldest there are.
_HEADERS = [
    "nanobind>=3.1,<4",
    "jaxlib==0.10.2; python_version < '3.15'",
    "jaxlib==0.11.1; python_version >= '3.15'",
]
_COMPILER = [
    f"nvidia-{part}==13.0.*"
    for part in ("cuda-nvcc", "nvvm", "cuda-crt", "cuda-runtime", "cuda-cccl")
]


def _requirements() -> list[str]:
    wanted = toolchain.architectures(os.environ.get("JAXMMA_CUDA_ARCHS", "auto"))
    compiler = _COMPILER if wanted and not toolchain.system_nvcc() else []
    return _HEADERS + compiler + ([toolchain.CUTLASS] if toolchain.needs_cutlass(wanted) else [])


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    return build.get_requires_for_build_wheel(config_settings) + _requirements()


def get_requires_for_build_editable(config_settings: Settings = None) -> list[str]:
    return build.get_requires_for_build_editable(config_settings) + _requirements()
