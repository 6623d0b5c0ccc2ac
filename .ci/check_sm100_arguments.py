"""Builds and runs sm100_host.cc, which checks what the sm_100 handler hands to CUTLASS.

Needs what check_sm120_layouts.py needs.
"""

import importlib.metadata
import subprocess
import sys
import tempfile
from pathlib import Path

from check_sm120_layouts import HEADERS, HERE

# CUTLASS names device functions that g++ has never seen, and CUDA calls that nothing here makes.
LENIENT = ["-fpermissive", "-w", "-ffunction-sections", "-Wl,--gc-sections"]


def main() -> int:
    command = ["g++", "-std=c++17", *LENIENT, f"-I{HERE.parent / 'ffi'}"]
    for package, folder in HEADERS.items():
        command += ["-isystem", str(importlib.metadata.distribution(package).locate_file(folder))]
    with tempfile.TemporaryDirectory() as work:
        program = Path(work, "sm100_host")
        subprocess.run([*command, HERE / "sm100_host.cc", "-o", program], check=True)
        return subprocess.run([program], check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
