"""Ctrl-C during the first import of Numba, and during the first compilation."""

import pytest

from ..support import run_python

PROGRAM = """
import signal, sys, threading, pytest, torch, accel

class Interrupter:
    has_fired = False

    def find_spec(self, name, *_):
        if name == {module!r} and not self.has_fired:
            self.has_fired = True
            {how}

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Interrupter())
x = torch.tensor([-1.0, 2.0], requires_grad=True)
with pytest.raises(KeyboardInterrupt):
    accel.nn.functional.relu(x)
y = accel.nn.functional.relu(x)
y.sum().backward()
assert "Masked" in y.grad_fn.name() and x.grad.tolist() == [0, 1]
"""
SIGNAL = "signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)"


@pytest.mark.parametrize(
    ("module", "how"),
    [
        pytest.param("llvmlite.binding.orcjit", SIGNAL, marks=pytest.mark.slow),
        pytest.param("numba.core.typing.templates", SIGNAL, marks=pytest.mark.slow),
        ("numba.cpython.listobj", SIGNAL),  # the first compilation imports it
        ("numba.core.imputils", "raise KeyboardInterrupt"),
    ],
    ids=["llvmlite", "numba", "compiling", "failed_import"],
)
def test_the_next_call_works(tmp_path, module, how):
    run_python(PROGRAM.format(module=module, how=how), ACCEL_CACHE_DIR=str(tmp_path))
