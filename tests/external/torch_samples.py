"""Drives torch's own sample inputs through accel. Importing them changes global settings, so this is a program.

python -m tests.external.torch_samples {ops,modules,optimizer,replays}
"""

import collections
import copy
import re
import sys
import warnings

import torch
from torch.testing import assert_close
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import accel
from accel._convert.ops import declaration_of
from accel._core.calls import Effect
from accel._host.launch import launch_count

F = accel.nn.functional
DTYPES = torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.int64, torch.complex64
RANDOM = "dropout", "rrelu"
counts = collections.Counter()


def ours_for(info):
    name = info.name.removeprefix("nn.functional.")
    function = accel.addcmul if name == "addcmul" else vars(F).get(name)
    if not getattr(function, "__module__", "").startswith("accel"):
        return None, None
    in_place = accel.addcmul_ if name == "addcmul" else vars(F).get(name + "_")
    if name == "where":  # the samples are in the method's order
        return lambda x, condition, other, **kwargs: F.where(condition, x, other, **kwargs), None
    if name in ("softmax", "log_softmax"):  # those of torch.softmax, whose third argument is the dtype
        return lambda x, dim, dtype=None: function(x, dim, dtype=dtype), None
    return function, in_place


def outcome(function, args, kwargs, parameters=()):
    """Results and gradients, or the type of the exception."""
    leaves = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor) and x.requires_grad]
    try:
        result = function(*args, **kwargs)
    except Exception as error:
        return type(error)
    outputs = [y for y in pytree.tree_leaves(result) if y.requires_grad]
    grads = [torch.arange(y.numel()).remainder(5).sub(2).to(y.dtype).view(y.shape) for y in outputs]
    leaves += parameters
    return pytree.tree_leaves(result), outputs and torch.autograd.grad(outputs, leaves, grads, materialize_grads=True)


def compare(label, found, expected, dtype, values=True, accepts_more=True):
    if isinstance(expected, type):
        assert found is expected or (accepts_more and not isinstance(found, type)), f"{label}: {found}, not {expected}"
    else:
        assert not isinstance(found, type), f"{label}: raised {found}"
        if not values:
            found, expected = pytree.tree_map_only(torch.Tensor, torch.zeros_like, (found, expected))
        # torch rounds each step to a half type, where accel rounds once.
        eps = torch.finfo(dtype).eps if dtype in (torch.bfloat16, torch.float16) else None
        scale = max(
            [1, *(x.detach().abs().nan_to_num(0, 0, 0).max().item() for x in pytree.tree_leaves(expected) if x.numel())]
        )
        tolerance = {"rtol": 2 * eps, "atol": 2 * eps * scale} if eps else {}
        assert_close(found, expected, equal_nan=True, msg=lambda text: f"{label}: {text}", **tolerance)
    counts[label.split()[0]] += 1


def check_ops():
    from torch.testing._internal.common_methods_invocations import op_db

    for info in op_db:
        function, in_place = ours_for(info)
        if function is None:
            continue
        for dtype in (dtype for dtype in DTYPES if info.supports_dtype(dtype, "cpu")):
            differentiable = dtype in info.supported_backward_dtypes("cpu")
            for index, sample in enumerate(info.sample_inputs("cpu", dtype, requires_grad=differentiable)):
                for each in (sample, sample.noncontiguous()) if index % 7 == 0 else (sample,):
                    args, kwargs, label = (each.input, *each.args), each.kwargs, f"{info.name} {dtype} {each.summary()}"
                    if kwargs.get("inplace"):
                        continue
                    values = not info.name.endswith(RANDOM) or kwargs.get("training") is False
                    compare(label, outcome(function, args, kwargs), outcome(info.op, args, kwargs), dtype, values)
                    if in_place and info.inplace_variant:
                        pair = (lambda x, *a, f=f, **k: f(x.clone(), *a, **k) for f in (in_place, info.inplace_variant))
                        compare(label, *(outcome(f, args, kwargs) for f in pair), dtype, values)
        for error in info.error_inputs("cpu") if info.error_inputs_func else ():
            sample = error.sample_input
            args = pytree.tree_map_only(torch.Tensor, with_gradient, (sample.input, *sample.args))
            results = (outcome(f, args, sample.kwargs) for f in (function, info.op))
            compare(f"{info.name} error {error.error_regex}", *results, torch.float32, accepts_more=False)


def with_gradient(tensor):
    return tensor.detach().requires_grad_(tensor.is_floating_point())


def check_modules():
    from torch.testing._internal.common_modules import module_db

    twins = {"BatchNorm1d": "SyncBatchNorm", "BatchNorm2d": "SyncBatchNorm", "BatchNorm3d": "SyncBatchNorm"}
    for info in module_db:
        name = info.module_cls.__name__
        ours_class = getattr(accel.nn, twins.get(name, name), None)
        if ours_class is None:
            continue
        for dtype, training in ((torch.float32, True), (torch.float64, False)):
            for sample in info.module_inputs_func(info, "cpu", dtype, True, training):
                make, call = sample.constructor_input, sample.forward_input
                theirs, ours = (
                    cls(*make.args, **make.kwargs).to(dtype).train(training) for cls in (info.module_cls, ours_class)
                )
                ours.load_state_dict(theirs.state_dict())
                results = [outcome(m, call.args, call.kwargs, list(m.parameters())) for m in (ours, theirs)]
                compare(
                    f"{name} {sample.desc}", *results, dtype, values=not (training and name in ("RReLU", "Dropout"))
                )
                assert_close(ours.state_dict(), theirs.state_dict())


def check_optimizer():
    from torch.testing._internal.common_optimizers import optim_db

    for name in ("SGD", "Adam", "AdamW"):
        (info,) = (info for info in optim_db if info.optim_cls is getattr(torch.optim, name))
        check_steps(name, getattr(accel.optim, "Fused" + name), info)
        check_refusals(name, getattr(accel.optim, "Fused" + name), info)


def check_steps(name, ours, info):
    for dtype in (torch.float32, torch.float64, torch.complex64):
        for sample in info.optim_inputs_func(device="cpu", dtype=dtype):
            params = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in ((3, 4), (), (5000,))]
            copies = copy.deepcopy(params)
            optimizers = ours(params, **sample.kwargs), info.optim_cls(copies, foreach=False, **sample.kwargs)
            for _ in range(4):
                for param, twin in zip(params, copies, strict=True):
                    param.grad = twin.grad = torch.randn_like(param)
                for optimizer in optimizers:
                    optimizer.step()
            compare(f"{name} {sample.desc}", params, copies, dtype)


def check_refusals(name, ours, info):
    from torch.testing._internal.common_optimizers import OptimizerErrorEnum

    for error in info.optim_error_inputs_func(device="cpu", dtype=torch.float32):
        assert error.error_on == OptimizerErrorEnum.CONSTRUCTION_ERROR
        sample = error.optimizer_error_input
        if not {"foreach", "fused", "differentiable"} & sample.kwargs.keys():
            params = [torch.zeros(1, requires_grad=True)] if sample.params is None else sample.params
            with warnings.catch_warnings(action="error"):
                try:
                    found = ours(params, **sample.kwargs)
                except Exception as raised:
                    found = type(raised)
            compare(f"{name} error {sample.desc}", found, error.error_type, torch.float32, accepts_more=False)


class NoHeavyOps(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert not re.search(r"mm$|mv$|dot$|convolution|attention", func.overloadpacket.__name__), func
        return func(*args, **(kwargs or {}))


class Replays(torch.overrides.TorchFunctionMode):
    """Holds each call that `convert` might make again to what it assumes: pure, cheap, and the same without grad."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, declaration = kwargs or {}, declaration_of(func)
        if not declaration.repeats or declaration.effect != Effect.READS or kwargs.get("inplace"):
            return func(*args, **kwargs)
        before = pytree.tree_map_only(torch.Tensor, lambda x: x.detach().clone(), (args, kwargs))
        state = torch.get_rng_state()
        result = func(*args, **kwargs)
        assert torch.equal(state, torch.get_rng_state()), func
        with NoHeavyOps(), torch.no_grad():
            assert_close(func(*args, **kwargs), result, rtol=0, atol=0, equal_nan=True, msg=str(func))
        if declaration.formula_holds is None:  # a norm updates its running statistics, of which a replay has copies
            pairs = zip(pytree.tree_leaves((args, kwargs)), pytree.tree_leaves(before), strict=True)
            assert_close(*zip(*[pair for pair in pairs if torch.is_tensor(pair[0])], strict=True), equal_nan=True)
        counts[declaration.name] += 1
        return result


def check_replays():
    from torch.testing._internal.common_methods_invocations import op_db

    for info in op_db:
        if info.supports_dtype(torch.float32, "cpu") and not info.name.startswith(("sparse", "jiterator")):
            for sample in list(info.sample_inputs("cpu", torch.float32, requires_grad=info.supports_autograd))[:20]:
                for function in (info.op, *(alias.op for alias in info.aliases)):
                    with Replays():
                        function(sample.input, *sample.args, **sample.kwargs)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    {"ops": check_ops, "modules": check_modules, "optimizer": check_optimizer, "replays": check_replays}[sys.argv[1]]()
    assert counts and (launch_count() > 0 or sys.argv[1] == "replays")
    print(f"{counts.total()} samples of {len(counts)} kinds, {launch_count()} launches: {dict(counts)}")
