"""What only a real GPU can show: streams, autograd's threads, graph capture and the absence of syncs."""

import pytest
import torch
from torch.testing import assert_close

import accel

from ..support import kernels_run, run_python

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
F = accel.nn.functional


def test_kernels_run_on_the_current_stream():
    x = torch.zeros(1 << 20, device="cuda", requires_grad=True)
    F.relu(x).sum().backward()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), kernels_run(2):
        torch.cuda._sleep(10**8)  # a kernel on another stream would overtake this
        y = F.relu(x + 1)
        (grad,) = torch.autograd.grad(y.sum(), x)
    torch.cuda.synchronize()
    assert y.min() == grad.min() == 1


def test_backward_loads_kernels_from_a_warm_cache(tmp_path):
    code = """
        import torch, accel
        x = torch.randn(9999, device="cuda", requires_grad=True)
        y = accel.nn.functional.relu(x)
        y.sum().backward()
        assert "Masked" in y.grad_fn.name() and torch.equal(x.grad, (x > 0).float())
    """
    for _ in range(2):
        run_python(code, ACCEL_CACHE_DIR=str(tmp_path))


def test_a_captured_graph_replays_with_new_inputs_and_masks():
    x, graph = torch.ones(9999, device="cuda", requires_grad=True), torch.cuda.CUDAGraph()

    def step():
        y = F.dropout(F.relu(x))
        return y.detach(), torch.autograd.grad(y.sum(), x)[0]

    with torch.cuda.stream(torch.cuda.Stream()):
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        y, grad = step()
    graph.replay()
    first = grad.clone()
    x.data.mul_(3)
    graph.replay()
    assert_close(y, 3 * grad)
    assert not torch.equal(grad, first)


def test_a_scaled_autocast_step_never_waits_for_the_gpu():
    layers = (
        torch.nn.Linear(128, 128),
        torch.nn.LayerNorm(128),
        accel.nn.Dropout(),
        torch.nn.ReLU(),
        torch.nn.Linear(128, 1),
    )
    model, x = accel.convert(torch.nn.Sequential(*layers).cuda()), torch.randn(4096, 128, device="cuda")
    # Without that option, GradScaler itself reads whether a gradient overflowed.
    optimizer = accel.optim.FusedSGD(model.parameters(), momentum=0.9, unscale_in_step=True)
    scaler = torch.amp.GradScaler(init_scale=8)
    try:
        for mode in ("default", "error"):  # the first step checks the kernels, which does wait
            torch.cuda.set_sync_debug_mode(mode)
            with torch.autocast("cuda"), kernels_run():
                loss = model(x).square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(param.isfinite().all() for param in model.parameters())
