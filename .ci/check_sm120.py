"""Checks the main loops of the sm_120 and sm_89 GEMMs, and prints their instructions for each MMA.

Needs cuobjdump and nvdisasm on the PATH, and a module built for both architectures.
"""

import argparse
import itertools
import re
import subprocess
import sys
from collections.abc import Iterator
from typing import NamedTuple

SHARED_LIMIT = 99 * 1024
RESERVED_SHARED = 1024  # What the driver keeps beside that, which cuobjdump lists as static.
ELEMENTS = ("E4M3", "E5M2", "E2M3", "E3M2", "E2M1")
FP8_PAIRS = [f"{a}.{b}" for a, b in itertools.product(ELEMENTS[:2], repeat=2)]

# For each architecture, the tensor-core instruction of each of its kernels.
EXPECTED = {
    "89": {f"QMMA.16832.F32.{pair}" for pair in FP8_PAIRS},
    "120": {
        *(f"QMMA.16832.F32.{pair}" for pair in FP8_PAIRS),
        *(f"QMMA.SF.16832.F32.{a}.{b}.E8" for a, b in itertools.product(ELEMENTS, repeat=2)),
        "OMMA.SF.16864.F32.E2M1.E2M1.E8",
        "OMMA.SF.16864.F32.E2M1.E2M1.UE4M3.4X",
    },
}

# An MMA's share of the operands is 1.5 registers, each of 4 or 8 elements. One shift of each
# register is all the unpacking that a loop may do.
MOST_BIT_OPERATIONS = 1.5
MOST_INSTRUCTIONS = 4.5
BIT_OPERATIONS = r"SHF|SHL|SHR|IMAD\.SHL|LOP3|PRMT|BFE|BFI|SGXT|LEA"
FORBIDDEN = {
    r"LDG\b|LD\b": "a synchronous global load",
    r"LDS\.[US]\d": "a shared-memory load of less than a word",
    r"STS|SHFL|F2F|I2F|F2I|HADD2|HMUL2|HFMA2\.(?!MMA)": "a conversion or a move of operands",
}


class Instruction(NamedTuple):
    address: int
    predicate: str
    opcode: str
    operands: str

    @property
    def target(self) -> int | None:
        return int(self.operands.split("0x")[-1], 16) if self.opcode.startswith("BRA") else None


def listings(module: str, *options: str) -> dict[tuple[str, str], str]:
    """Each kernel's part of one of cuobjdump's listings, by architecture and name."""
    command = ["cuobjdump", *options, module]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    found = {}
    for section in text.split("\narch = sm_")[1:]:
        architecture = section.split()[0].rstrip("af")
        for listing in re.split(r"\n\s*Function (?:: )?", section)[1:]:
            name = listing.split()[0].rstrip(":")
            if architecture in EXPECTED and "narrow_gemm_kernel" in name:
                found[architecture, name] = listing
    return found


def parse(listing: str) -> list[Instruction]:
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(@\S+ )?([\w.]+)([^;]*);", listing)
    return [Instruction(int(address, 16), *rest) for address, *rest in lines]


def count(code: list[Instruction], pattern: str) -> int:
    return sum(bool(re.match(pattern, instruction.opcode)) for instruction in code)


def main_loop(code: list[Instruction]) -> list[Instruction]:
    """What one turn of the innermost loop with an MMA runs, if no NVFP4 scale is negative."""
    branches = [(i.address, i.target) for i in code if i.target is not None]
    loops = ([i for i in code if target <= i.address <= end] for end, target in branches)
    loop = min((loop for loop in loops if count(loop, r"\wMMA")), key=len, default=[])
    if count(loop, r"BAR\.RED"):
        start, end = next(b for b in branches if b[0] >= loop[0].address)
        loop = [i for i in loop if not start < i.address < end]
    # The compiler fills waits with instructions that never run.
    return [i for i in loop if i.predicate.strip() not in ("@!PT", "@!UPT") and i.opcode != "NOP"]


def loop_problems(loop: list[Instruction]) -> Iterator[str]:
    mmas = count(loop, r"\wMMA")
    if not count(loop, "LDGSTS"):
        yield "has no asynchronous copy in its main loop"
    if not count(loop, r"LDSM.*\.4$") or count(loop, r"LDSM(?!.*\.4$)"):
        yield "does not load its operands four matrices at a time"
    # NVFP4 reads two words to look for negative scales.
    if not count(loop, r"LDS\.128") or count(loop, r"LDS(?!M|\.128)") > 2:
        yield "does not load its scales 16 bytes at a time"
    for pattern, what in FORBIDDEN.items():
        if count(loop, pattern):
            yield f"has {what} in its main loop"
    for pattern, limit in ((BIT_OPERATIONS, MOST_BIT_OPERATIONS), ("", MOST_INSTRUCTIONS)):
        if (found := count(loop, pattern)) > limit * mmas:
            yield f"has {found} {'bit operations' if pattern else 'instructions'} for {mmas} MMAs"


def resource_problems(name: str, usage: str, code: list[Instruction]) -> Iterator[str]:
    sizes = {key: int(size) for key, size in re.findall(r"\b(STACK|SHARED|LOCAL):(\d+)", usage)}
    if sizes["STACK"] or sizes["LOCAL"] or count(code, "STL|LDL"):
        yield "spills registers"
    (dynamic,) = re.findall(r"Li(\d+)E", name)  # The kernel's second template argument.
    shared = int(dynamic) + max(sizes["SHARED"] - RESERVED_SHARED, 0)
    if shared > SHARED_LIMIT:
        yield f"takes {shared} bytes of shared memory"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("module", help="the compiled jaxmma._cuda")
    module = parser.parse_args().module
    usage = listings(module, "--dump-resource-usage")
    names = ",".join({name for _, name in usage})
    kernels = listings(module, "--dump-sass", "--function", names) if names else {}

    problems = []
    missing = {(arch, opcode) for arch, opcodes in EXPECTED.items() for opcode in opcodes}
    for (architecture, name), listing in kernels.items():
        code = parse(listing)
        loop = main_loop(code)
        opcodes = {i.opcode for i in loop if re.match(r"\wMMA", i.opcode)}
        if len(opcodes) != 1 or not opcodes <= EXPECTED[architecture]:
            problems.append(f"sm_{architecture} {name} multiplies with {sorted(opcodes)}")
            continue
        (opcode,) = opcodes
        missing.discard((architecture, opcode))
        label = f"sm_{architecture} {opcode}"
        print(f"{label:46}{len(loop) / count(loop, opcode):.1f} instructions for each MMA")
        found = [*loop_problems(loop), *resource_problems(name, usage[architecture, name], code)]
        problems += [f"{label} {problem}" for problem in found]
    problems += [f"sm_{arch} has no kernel on {opcode}" for arch, opcode in sorted(missing)]
    print(*problems, f"{len(kernels)} kernels checked, {len(problems)} problems", sep="\n")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
