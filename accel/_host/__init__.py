"""The Cython host code, built from `pyx/`."""

import torch  # noqa: F401  (first, so that the extensions bind to torch's OpenMP runtime and share its pool)
