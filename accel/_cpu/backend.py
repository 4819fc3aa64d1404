"""Finds or compiles a CPU kernel, and loads it. With a warm cache, Numba is never imported."""

import itertools
from collections.abc import Sequence

import torch
from llvmlite import binding

from .. import _cache
from .._host.launch import CpuVariant, Variant
from .._lanes.kernel import Kernel, KernelSpec
from . import target


class CpuBackend:
    on_host = True  # reading a value costs no synchronisation
    most_fused_tensors = 256  # no chain has as many

    def __init__(self) -> None:
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        self.variants: dict[object, Variant] = {}
        self._jit = binding.create_lljit_compiler()
        self._numbers = itertools.count()

    def load(self, kernel: Kernel, arguments: Sequence[object]) -> Variant:
        spec = KernelSpec.of(kernel, arguments, cuda=False)
        with _cache.lock:
            name, code = _cache.fetch(spec, target.describe(), lambda: _compile(spec))
            builder = binding.JITLibraryBuilder().add_object_img(code).add_current_process()
            library = builder.export_symbol(name).link(self._jit, f"kernel{next(self._numbers)}")
        return CpuVariant(library[name], spec.span, spec.single, (library, self._jit))

    def upload(self, table: torch.Tensor) -> torch.Tensor:
        return table

    def is_capturing(self) -> bool:
        return False


def _compile(spec: KernelSpec) -> tuple[str, bytes]:
    from .compiler import compile_object

    return compile_object(spec)
