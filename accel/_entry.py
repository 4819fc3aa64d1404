"""The one name of accel's that pickles of converted models hold. It must never move, nor change how it is called."""

import sys

from torch import is_grad_enabled
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn import Module

from . import _torch
from ._convert import cuda_graphs, fast_paths, hooks
from ._convert.compiled import warn_if_compiled_whole
from ._convert.hooks import HOOK_KEY as HOOK_KEY
from ._convert.options import defers_logits, has_budget
from ._convert.scope import current


def forward_hook(module: Module, args: object, *output: object) -> None:
    """Runs before each converted module's forward; and, with its output, after that of an outermost one."""
    if not (output or is_grad_enabled() or defers_logits(module)):
        return
    if is_dynamo_compiling():
        if not output and is_grad_enabled() and has_budget(module):
            warn_if_compiled_whole()
        return
    scope = current.scope
    if output:
        scope.leave_forward(module, sys._getframe(1), output[-1])
    elif scope.thread.in_forward() or (not is_grad_enabled() and scope.thread.in_generation()):
        hooks.let_idle(module)
    elif not (scope.is_unconverted() or is_compiling()):
        if not is_grad_enabled() and scope.enter_generation(module, args, sys._getframe(1)):
            return
        # Only now: a second hook on every module would slow a small model's inference by another 7%.
        _torch.add_last_hook(module, HOOK_KEY, forward_hook)
        scope.enter_forward(module, args, sys._getframe(1))


# Here, so that they serve a model that is unpickled too.
fast_paths.install(forward_hook)
cuda_graphs.install(forward_hook)
