"""The few calls into the CUDA driver. It is reached by its C interface, so that Cython launches without Python."""

import ctypes
import sys
from ctypes import byref, c_char_p, c_int, c_void_p
from typing import Any

_CAPABILITY_ATTRIBUTES = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR


def open_library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


class Driver:
    """One device, in the primary context that torch uses too."""

    def __init__(self, library: ctypes.CDLL, index: int) -> None:
        self._library = library
        self._call("cuInit", 0)
        device = self._get(c_int, "cuDeviceGet", index)
        self.context = self._get(c_void_p, "cuDevicePrimaryCtxRetain", device)
        major, minor = (self._get(c_int, "cuDeviceGetAttribute", code, device) for code in _CAPABILITY_ATTRIBUTES)
        self.capability = major, minor

    def load(self, image: bytes, name: bytes) -> int:
        """Loads a module for good, and returns the handle of its kernel."""
        self._call("cuCtxPushCurrent_v2", c_void_p(self.context))
        try:
            module = self._get(c_void_p, "cuModuleLoadData", image)
            return self._get(c_void_p, "cuModuleGetFunction", c_void_p(module), name)
        finally:
            self._get(c_void_p, "cuCtxPopCurrent_v2")

    def address(self, name: str) -> int | None:
        return ctypes.cast(getattr(self._library, name), c_void_p).value

    def check(self, status: int, name: str) -> None:
        if status:
            text = c_char_p()
            self._library.cuGetErrorString(status, byref(text))
            raise RuntimeError(f"{name} failed with CUDA error {status}: {(text.value or b'unknown').decode()}")

    def _call(self, name: str, *args: object) -> None:
        self.check(getattr(self._library, name)(*args), name)

    def _get(self, kind: Any, name: str, *args: object) -> Any:
        result = kind()
        self._call(name, byref(result), *args)
        return result.value
