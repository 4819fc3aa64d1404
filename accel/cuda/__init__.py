"""The CUDA back end. It has no public names: ops use it for CUDA tensors, and load it on the first such call."""
