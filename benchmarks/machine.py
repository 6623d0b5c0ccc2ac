"""The device that is being measured, and the software on it."""

import contextlib
import ctypes
import functools
import importlib.metadata
import os
import platform
import re
from pathlib import Path

import jax

import jaxmma
from jaxmma._src.backends.cpu import library as cpu_library
from jaxmma._src.backends.target import default_target

_L2_CACHE_SIZE = 38  # A CUdevice_attribute.


def capability() -> int:
    """The default device's compute capability, such as 90; 0 if it is no NVIDIA GPU."""
    return default_target().capability


def _ask_driver(function: str, *arguments: int) -> int:
    value = ctypes.c_int()
    if status := getattr(ctypes.CDLL("libcuda.so.1"), function)(ctypes.byref(value), *arguments):
        raise RuntimeError(f"{function} returned CUDA error {status}")
    return value.value


@functools.cache
def cache_bytes() -> int:
    """The size of the GPU's L2 cache; 0 on other devices."""
    if not capability():
        return 0
    return _ask_driver("cuDeviceGetAttribute", _L2_CACHE_SIZE, _ask_driver("cuDeviceGet", 0))


def on_cpu() -> bool:
    return default_target().platform == "cpu"


def cpu_cache_bytes() -> int:
    """The size of the processor's largest cache; a generous guess outside Linux."""
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return 1024 * max((int(size.read_text().rstrip("K\n")) for size in sizes), default=2**16)


def _processor() -> str:
    if platform.system() != "Linux":
        return f"{platform.machine()}, {os.cpu_count()} cores"
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{model[1] if model else platform.machine()}, {len(os.sched_getaffinity(0))} cores"


def card() -> str:
    return _processor() if on_cpu() else str(jax.local_devices()[0].device_kind)


def software() -> dict[str, str]:
    """Versions, and the flags that change what XLA compiles."""
    found = {"jaxmma": jaxmma.__version__, "Python": platform.python_version()}
    for package in ("jax", "jaxlib", "nvidia-cublas", "torch", "humming-kernels"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    if capability():
        version = _ask_driver("cuDriverGetVersion")
        found["CUDA driver"] = f"{version // 1000}.{version % 1000 // 10}"
    if on_cpu():
        found["CPU kernels"] = cpu_library.LIBRARY.instructions or "none"
    if flags := os.environ.get("XLA_FLAGS"):
        found["XLA_FLAGS"] = flags
    return found
