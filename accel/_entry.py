"""The one name of accel's that pickles of converted models hold. It must never move, nor change how it is called."""

import sys

from torch.compiler import is_compiling

from ._convert import scope


def forward_hook(module: object, args: object, *output: object) -> None:
    """Runs before each converted module's forward, and with its output after it."""
    if is_compiling():
        return
    if output:
        scope.current.scope.leave_forward(sys._getframe(1))
    else:
        scope.current.scope.enter_forward(sys._getframe(1))
