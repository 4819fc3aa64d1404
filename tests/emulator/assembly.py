"""Checks what a CUDA kernel becomes on real GPUs."""

import os
import re

from accel.cuda import _compiler

TURING, AMPERE, HOPPER, BLACKWELL = (7, 5), (8, 0), (9, 0), (12, 0)
# Assembling for all four takes a tenth of the tests' time, so only `make test-all` does.
CAPABILITIES = (TURING, AMPERE, HOPPER, BLACKWELL) if os.environ.get("ASSEMBLE_FOR_ALL_GPUS") else (TURING, HOPPER)
MOST_REGISTERS = 128  # with more, a multiprocessor runs a single block


def check(spec, ptx, capability):
    assert not (spec.single and ".f64" in ptx), f"float64 arithmetic in a float32 kernel: {spec}"
    cubin, report = _compiler.assemble(ptx, capability, verbose=True)
    assert cubin.startswith(b"\x7fELF")
    spills = re.findall(r"(\d+) bytes (?:spill stores|spill loads|stack frame)", report)
    registers = int(re.search(r"Used (\d+) registers", report)[1])
    assert set(spills) == {"0"} and registers <= MOST_REGISTERS, f"{spec} on {capability}: {report}"


def check_quickly(spec, code):
    """Later GPUs take an earlier one's PTX, which spares compiling. `code` is Numba's library, made for AMPERE."""
    if any("cvt.rn.bf16" in text for text in code.llvm_strs):
        oldest, later = _compiler.compile_ptx(spec, TURING), code.get_asm_str(cc=AMPERE)
    else:
        oldest = later = code.get_asm_str(cc=TURING)
    for capability in CAPABILITIES:
        check(spec, oldest if capability == TURING else later, capability)
