"""The CUDA back end. It has no public names: ops use it for CUDA tensors, and load it on the first such call.

The kernels are tuned from their assembled code. The tests hold every one that they run to 128 registers and no spill,
and so all those of ResNet-50, in both layouts, and of Llama, with and without autocast and budgets.

- A fused rebuild walks all rows as one, and beyond 2^31 elements row by row. It reads at most eight tensors, and a
  longer chain runs in parts.
- A softmax row takes a warp up to 1,024 elements, and a block beyond.
- A channel sum with channels last, or over small planes, gives each block 256 rows of 64 columns.
"""
