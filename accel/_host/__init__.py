"""Host code in Cython: reading tensors, launching kernels, and watching storages."""

import torch  # noqa: F401  (first, so that the extensions bind to torch's OpenMP runtime and share its pool)
