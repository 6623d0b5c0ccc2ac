"""Checks the machine code in the CUDA module, since CI has no GPU to run it on.

Needs cuobjdump and nvdisasm on the PATH.
"""

import argparse
import re
import subprocess
import sys
from collections.abc import Iterator
from typing import NamedTuple

HOPPER = "90a"
SM100 = ("100f", "100a")
# For each GEMM and Kind in ffi/cuda/sm100/. A tensor-memory operand after idesc holds the scales.
SM100_SCALES = r"\b.* idesc\[\w+\], tmem\["
SM100_INSTRUCTIONS = {
    ("gemm_kernel", 0): f"UTCQMMA{SM100_SCALES}",
    ("gemm_kernel", 1): f"UTCOMMA{SM100_SCALES}",
    ("gemm_kernel", 2): f"UTCOMMA{SM100_SCALES}",
    ("grouped_gemm_kernel", 0): f"UTCQMMA{SM100_SCALES}",
    ("grouped_gemm_kernel", 2): f"UTCOMMA{SM100_SCALES}",
    ("grouped_gemm_kernel", 3): r"UTCQMMA\b",
    ("grouped_gemm_kernel", 4): r"UTCQMMA\b",
    ("grouped_gemm_kernel", 5): r"UTCHMMA\b",
}
SM100_SHARED_BYTES = 228 * 1024  # With the 1 KB that the system reserves, which SHARED counts.


class Kernel(NamedTuple):
    architecture: str
    name: str
    listing: str

    def __str__(self) -> str:
        return f"{self.name} (sm_{self.architecture})"


def gemm_kernels(module: str, *options: str) -> list[Kernel]:
    """Each GEMM kernel's part of one of cuobjdump's listings."""
    dumped = subprocess.run(["cuobjdump", *options, module], capture_output=True, text=True)
    if dumped.returncode:  # Otherwise it only warns of each file that lacks a named function.
        sys.exit(dumped.stderr)
    return [
        Kernel(architecture, name, listing)
        for architecture, code in _sections(r"^arch = sm_(\w+)$", dumped.stdout)
        for name, listing in _sections(r"^\s*Function (?:: )?([^\s:]+):?$", code)
        if "gemm_kernel" in name
    ]


def _sections(heading: str, text: str) -> Iterator[tuple[str, str]]:
    parts = re.split(heading, text, flags=re.MULTILINE)
    return zip(parts[1::2], parts[2::2], strict=True)


def sm100_problems(code: list[Kernel], usage: list[Kernel]) -> Iterator[str]:
    """A kernel's name holds its Kind and its dynamic shared memory, which no listing shows."""
    for (gemm, kind), instruction in SM100_INSTRUCTIONS.items():
        name = re.compile(rf"5sm100{len(gemm)}{gemm}IL\w+?KindE{kind}ELi(\d+)E")
        found = [k for k in code if k.architecture in SM100 and name.search(k.name)]
        if len(found) != 1:
            yield f"there are {len(found)} sm_100 {gemm}s of kind {kind}; expected one"
        for kernel in found:
            if not re.search(rf"\b{instruction}", kernel.listing):
                yield f"{kernel} holds no {instruction}"
        for kernel in usage:
            if dynamic := name.search(kernel.name):
                static = re.findall(r"\bSHARED:(\d+)", kernel.listing)[0]
                if (size := int(static) + int(dynamic[1])) > SM100_SHARED_BYTES:
                    yield f"{kernel} needs {size} bytes of shared memory, of {SM100_SHARED_BYTES}"


def problems(code: list[Kernel], usage: list[Kernel], architectures: list[str]) -> Iterator[str]:
    for architecture in architectures:
        if not any(kernel.architecture == architecture for kernel in code):
            yield f"there is no GEMM kernel for sm_{architecture}"
    if {kernel[:2] for kernel in code} != {kernel[:2] for kernel in usage}:
        yield "cuobjdump's code and resource listings name different kernels"

    fp8 = [kernel for kernel in code if kernel.architecture == HOPPER and "Fp8" in kernel.name]
    if HOPPER in architectures and not fp8:
        yield "there is no Hopper FP8 GEMM kernel"
    for kernel in fp8:
        if not re.search(r"\bQGMMA\b", kernel.listing):
            yield f"{kernel} holds no QGMMA"

    if "100" in architectures or "103" in architectures:
        yield from sm100_problems(code, usage)

    for kernel in code:
        if spills := re.findall(r"\b(?:STL|LDL)\b", kernel.listing):
            yield f"{kernel} holds {len(spills)} STL and LDL instructions"
    for kernel in usage:
        sizes = re.findall(r"\b(?:STACK|LOCAL):\d+", kernel.listing)
        if sizes != ["STACK:0", "LOCAL:0"]:
            yield f"{kernel} has {' '.join(sizes) or 'no sizes listed'}; expected STACK:0 LOCAL:0"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("module", help="the compiled jaxmma._cuda")
    parser.add_argument("architectures", nargs="+", help="those that it must hold, such as 80 90a")
    options = parser.parse_args()
    usage = gemm_kernels(options.module, "--dump-resource-usage")
    names = ",".join({kernel.name for kernel in usage})  # The quantizers are slow to disassemble.
    code = gemm_kernels(options.module, "--dump-sass", "--function", names)
    found = list(problems(code, usage, options.architectures))
    print(*found, f"{len(code)} GEMM kernels checked, {len(found)} problems", sep="\n")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
