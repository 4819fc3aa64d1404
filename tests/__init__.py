"""The tests. Their folders mirror the package's.

`make test` leaves out those marked `slow`: torch's `op_db`, the Hugging Face Trainer, Lightning, installation, the
demo, the notebook, fine-tuning, 2^31 elements, Ctrl-C at every point, and a rehearsal of `make gpu-check`.
A case marked `slow_if_emulated` is slow in the emulator alone.
`pytest -m emulator` selects those that run CUDA's kernels without a GPU (see `emulator`), and `-m as_cuda` those with
CUDA's other choices (see `as_cuda`).

A fixture says where a test runs:

- `device`: on the CPU, in the emulator and on a GPU. In `convert`, the emulator comes with CUDA's choices.
- `gpu`: with CUDA's choices, and on a GPU.
- `either_way`: on CPU tensors, without and with CUDA's choices.

`support.kernels_run` proves that a kernel served the call.
"""
