"""The small language that rules and kernels are written in. Running it emits LLVM IR inside a Numba intrinsic."""
