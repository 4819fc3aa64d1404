"""A GPU's nodes run on a thread of autograd's, which has torch's thread-local state and none of Python's."""

import contextlib

import pytest
import torch
from torch.autograd import Variable

_DEPTH = 62  # of nested backward passes, from which the engine hands them to another thread, as it does for a GPU


class _Calling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, seed, run):
        ctx.run = run
        return seed.new_empty(0)

    @staticmethod
    def backward(ctx, _):
        ctx.run()
        return None, None


class _Engine:
    def __init__(self, real):
        self.real = real

    def __getattr__(self, name):
        return getattr(self.real, name)

    def run_backward(self, *args, **kwargs):
        is_batched = torch._C._dispatch_tls_is_dispatch_key_included(torch._C._parse_dispatch_key("VmapMode"))
        if torch._C._current_graph_task_id() >= 0 or is_batched or torch._C._are_functorch_transforms_active():
            return self.real.run_backward(*args, **kwargs)
        results, errors = [], []

        def run():
            try:
                results.append(self.real.run_backward(*args, **kwargs))
            except BaseException as error:  # that thread would lose it
                errors.append(error)

        self._nest(_DEPTH, run)
        if errors:
            raise errors.pop()
        return results.pop()

    def _nest(self, depth, run):
        if not depth:
            return run()
        with torch.inference_mode(False), torch.enable_grad(), torch._C.DisableTorchFunction():
            root = _Calling.apply(torch.empty(0, requires_grad=True), lambda: self._nest(depth - 1, run))
            grad = root.detach()
        return self.real.run_backward((root,), (grad,), False, False, (), allow_unreachable=True, accumulate_grad=True)


@contextlib.contextmanager
def backward_on_another_thread():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Variable, "_execution_engine", _Engine(Variable._execution_engine))
        yield
