"""Why a group of CUDA kernels cannot run on a target. Each function gives None if it can."""

from jaxmma._src.backends.cuda import library
from jaxmma._src.backends.target import Target


def portable(target: Target) -> str | None:
    if target.capability < library.OLDEST_CAPABILITY:
        return f"needs an NVIDIA GPU of sm_{library.OLDEST_CAPABILITY} or later, not {target}"
    return library.LIBRARY.refusal(target)


def hopper(target: Target) -> str | None:
    if target.capability != 90:
        return f"needs an sm_90 GPU, not {target}"
    if "90a" not in library.LIBRARY.architectures:
        return library.LIBRARY.failure or library.not_built(target)
    return None


def missing_build(target: Target) -> str | None:
    """What to fix, if this GPU has kernels that the installed jaxmma cannot call."""
    if target.exporting or target.capability < library.OLDEST_CAPABILITY:
        return None
    return hopper(target) if target.capability == 90 else portable(target)
