"""Builds and runs sm120_host.cc, which compares the sm_120 GEMM's layouts with CuTe's.

Needs g++, and the headers in the packages nvidia-cutlass, nvidia-cuda-runtime, nvidia-cuda-crt and
nvidia-cuda-cccl.
"""

import importlib.metadata
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
HEADERS = {
    "nvidia-cutlass": "cutlass_library/source/include",
    "nvidia-cuda-runtime": "nvidia/cu13/include",
    "nvidia-cuda-cccl": "nvidia/cu13/include/cccl",
}


def main() -> int:
    flags = ["-std=c++17", "-Wall", "-Wno-unknown-pragmas", f"-I{HERE.parent / 'ffi'}"]
    for package, folder in HEADERS.items():
        flags += ["-isystem", str(importlib.metadata.distribution(package).locate_file(folder))]
    with tempfile.TemporaryDirectory() as work:
        program = Path(work, "sm120_host")
        built = subprocess.run(["g++", *flags, HERE / "sm120_host.cc", "-o", program], check=False)
        return built.returncode or subprocess.run([program], check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
