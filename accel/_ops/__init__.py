"""The ops: whether a kernel or torch serves a call, and the autograd Functions around the kernels.

Traps:

- A kernel cannot raise, so check before the launch. Read pointers afresh each time, and bump versions after a write.
- DLPack drops the negative and conjugate bits, and gives no memory for fake and batched tensors. Arriving gradients
  must pass the gate too.
- `torch.library.custom_op` gives silent zeros under `jvp`, and in-place Functions give wrong gradients when compiled.
  Hence `torch.autograd.Function`, and torch's op under every transform.
- torch's own edge cases differ between releases and devices. `_runtime/edge_cases.py` reads them.
- Users' hooks see a node's outputs, so a Function returns as many as torch's op. If a double backward must reach an
  input that was not saved, take a link to it from `_runtime/links.py`, and add no output for that.
- A double backward differentiates a backward in its saved input too, which a kernel cannot: use torch's ops when grad
  mode is on.
"""
