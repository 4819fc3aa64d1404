"""Compiles a CUDA kernel's NVVM IR for the host."""

import ctypes
import itertools
import re

from llvmlite import binding

from accel._cpu import target
from accel.cuda import _compiler

from . import assembly

describe_host = target.describe

_PRELUDE = """
declare i32 @emulated_shuffle(i32, i32, i32, i32, i32)
define {i32, i1} @emulated_shuffle_pair(i32 %a, i32 %b, i32 %c, i32 %d, i32 %e) {
  %value = call i32 @emulated_shuffle(i32 %a, i32 %b, i32 %c, i32 %d, i32 %e)
  %pair = insertvalue {i32, i1} {i32 0, i1 true}, i32 %value, 0
  ret {i32, i1} %pair
}
define float @emulated_from_half(i16 %bits) {
  %half = bitcast i16 %bits to half
  %value = fpext half %half to float
  ret float %value
}
define i16 @emulated_to_half(float %value) {
  %half = fptrunc float %value to half
  %bits = bitcast half %half to i16
  ret i16 %bits
}
define i16 @emulated_to_bfloat(float %value) {
  %bits = bitcast float %value to i32
  %upper = lshr i32 %bits, 16
  %odd = and i32 %upper, 1
  %nudged = add i32 %bits, 32767
  %sum = add i32 %nudged, %odd
  %shifted = lshr i32 %sum, 16
  %rounded = trunc i32 %shifted to i16
  %nan = fcmp uno float %value, %value
  %result = select i1 %nan, i16 32767, i16 %rounded
  ret i16 %result
}
declare void @emulated_access(i64, i32)
define void @emulated_wide_access(ptr addrspace(1) %pointer, i32 %size) {
  %address = ptrtoint ptr addrspace(1) %pointer to i64
  call void @emulated_access(i64 %address, i32 %size)
  ret void
}
"""
_REWRITES = [
    (r'^(target |@"llvm.used"|!nvvm).*$', ""),
    (r'@"llvm.nvvm.read.ptx.sreg.tid.x"', '@"emulated_thread"'),
    (r'@"llvm.nvvm.read.ptx.sreg.ctaid.x"', '@"emulated_block"'),
    (r'@"llvm.nvvm.shfl.sync.i32"', '@"emulated_shuffle_pair"'),
    (r'@"llvm.nvvm.barrier0"', '@"emulated_barrier"'),
    (r'asm\s+"cvt.f32.f16 [^"]*", "[^"]*"', "@emulated_from_half"),
    (r'asm\s+"cvt.rn.f16.f32 [^"]*", "[^"]*"', "@emulated_to_half"),
    (r'asm\s+"cvt.rn.bf16.f32 [^"]*", "[^"]*"', "@emulated_to_bfloat"),
    (r'@"__nv_', '@"'),  # libdevice has libm's functions
    # A GPU faults on a misaligned access.
    (
        r'^.*addrspace\(1\)\* (%"[^"]+"), align (\d+)$',
        r"  call void @emulated_wide_access(ptr addrspace(1) \1, i32 \2)\n\g<0>",
    ),
]
_DECLARATIONS = """
declare float @emulated_from_half(i16)
declare i16 @emulated_to_half(float)
declare i16 @emulated_to_bfloat(float)
declare void @emulated_wide_access(ptr addrspace(1), i32)
"""


def compile_image(spec):
    from numba.core.compiler_lock import global_compiler_lock
    from numba.cuda.compiler import _compile_pyfunc_with_fixup

    with global_compiler_lock:
        code, _ = _compile_pyfunc_with_fixup(
            *_compiler.numba_kernel(spec, assembly.AMPERE),
            device=False,
            abi="numba",
            cc=assembly.AMPERE,
            launch_bounds=_compiler.BLOCK,
        )
        assembly.check_quickly(spec, code)
    name, slots = code._entry_name, range(spec.slot_count)
    entry = "\n".join(
        [
            f'declare void @"{name}"({", ".join("i64" for _ in slots)})',
            "define void @entry(ptr %parameters) {",
            *(f"%p{i} = getelementptr ptr, ptr %parameters, i64 {i}" for i in slots),
            *(f"%q{i} = load ptr, ptr %p{i}\n%a{i} = load i64, ptr %q{i}" for i in slots),
            f'call void @"{name}"({", ".join(f"i64 %a{i}" for i in slots)})',
            "ret void }",
        ]
    )
    module = binding.parse_assembly(_PRELUDE + entry)
    for text in code.llvm_strs:
        for pattern, replacement in _REWRITES:
            text = re.sub(pattern, replacement, text, flags=re.MULTILINE)
        module.link_in(binding.parse_assembly(text + _DECLARATIONS))
    module.triple = binding.get_process_triple()
    machine = binding.Target.from_triple(module.triple).create_target_machine(
        cpu=binding.get_host_cpu_name(), features=binding.get_host_cpu_features().flatten(), opt=0, jit=True
    )
    module.verify()
    image = machine.emit_object(module)
    return "entry", len(image).to_bytes(8, "little") + image


_modules = {}
_numbers = itertools.count(1)
_jit = []


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
def load_image(image):
    if not _jit:
        _jit.append(binding.create_lljit_compiler())
    number, code = next(_numbers), ctypes.string_at(image + 8, ctypes.c_int64.from_address(image).value)
    builder = binding.JITLibraryBuilder().add_object_img(code).add_current_process().export_symbol("entry")
    _modules[number] = builder.link(_jit[0], f"module{number}")
    return number


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p)
def find_kernel(module, name):
    return _modules[module][name.decode()]
