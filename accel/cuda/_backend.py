"""Finds or compiles a CUDA kernel, and loads it on one device."""

import importlib.metadata
from collections.abc import Sequence

import torch

from .. import _cache
from .._host.launch import CudaVariant, Variant
from .._lanes.kernel import BLOCK, Kernel, KernelSpec
from ._driver import Driver


class CudaBackend:
    on_host = False
    most_fused_tensors = 8  # each takes up to 8 registers while it is in flight; beyond 128, one block runs alone

    def __init__(self, driver: Driver, device: torch.device) -> None:
        self.variants: dict[object, Variant] = {}
        self.driver, self.device = driver, device
        self.target = f"sm {driver.capability} {importlib.metadata.version('numba-cuda')} {torch.version.cuda}"

    def load(self, kernel: Kernel, arguments: Sequence[object]) -> Variant:
        spec = KernelSpec.of(kernel, arguments, cuda=True)
        with _cache.lock:
            name, image = _cache.fetch(spec, self.target, lambda: self.compile(spec))
            function = self.driver.load(image, name.encode())
        return CudaVariant(function, spec.span, spec.single, spec.threads, BLOCK, self.driver)

    def compile(self, spec: KernelSpec) -> tuple[str, bytes]:
        from ._compiler import compile_image

        return compile_image(spec, self.driver.capability)

    def upload(self, table: torch.Tensor) -> torch.Tensor:
        """From pinned memory the copy waits for nothing, and torch keeps that memory until it is done."""
        return table.pin_memory().to(self.device, non_blocking=True)

    def is_capturing(self) -> bool:
        """A CUDA graph would replay one seed, or one stale table, for ever."""
        with torch.cuda.device(self.device):
            return torch.cuda.is_current_stream_capturing()
