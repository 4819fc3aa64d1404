"""CUDA's choices on CPU tensors, so that the branches which `convert` takes on a GPU run without one.

torch's side is changed in its dispatcher, below anything that accel can see. So accel meets the very nodes and casts
that it would on a GPU, and has to find them out in the same way. Streams, the GPU's generator and cuDNN's convolutions
have no stand-in.

The choices are CUDA's nodes for dropout, RMS norm, batch norm and attention, its edge cases, its autocast lists, and
backward on another thread. A branch on `is_cuda` would miss them. Instead ask torch what it does, as
`_runtime/edge_cases.py` and `_runtime/autocast.py` do, or add a field to `Behaviour` in `_runtime/devices.py`.
"""

import contextlib
import warnings

import torch

from accel._convert.ops import norms
from accel._core import operands
from accel._runtime import autocast, edge_cases

from .. import emulator
from ..support import following_small_tensors
from . import autocast_lists, engine, kernels


def _forget_what_torch_did():
    autocast._widens.cache_clear()
    norms._group_norm_loses_layout.cache_clear()
    operands.trusted_formulas.clear()
    edge_cases.read(torch.device("cpu"))


@contextlib.contextmanager
def pretending():
    with contextlib.ExitStack() as stack:
        stack.enter_context(emulator.emulating())
        stack.enter_context(following_small_tensors("cpu"))
        stack.enter_context(engine.backward_on_another_thread())
        stack.callback(_forget_what_torch_did)
        library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
        with warnings.catch_warnings(action="ignore"):  # that a kernel is being replaced
            kernels.register(library)
            autocast_lists.register(library)
        _forget_what_torch_did()
        yield
