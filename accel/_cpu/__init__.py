"""The CPU back end: Numba range kernels over SIMD vectors."""
