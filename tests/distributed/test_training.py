"""`convert` and FusedSGD under DDP and FSDP2, against plain torch in one process."""

import contextlib
import copy
import os
import runpy
import socket
import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import accel
from accel.nn._batch_norm import InPlaceABN, SyncBatchNorm
from accel.optim._engine import Stepper
from tests.convert.budget_support import WIDTH, count_of, heavy_calls
from tests.support import ROOT, kernels_run

from .ranks import LOOPBACK, TIMEOUT, collectives

OPTIONS = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}


def convolutional(*norm):
    norm = norm or (nn.BatchNorm2d(8), nn.ReLU(inplace=True))
    return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), *norm, nn.Conv2d(8, 1, 3), nn.GELU()).double()


def follows_one_process(rank, size, model, reference, shape, replays=False):
    """With `replays`, each step must also run more heavy ops than the reference does."""
    optimizer = accel.optim.FusedSGD(model.parameters(), **OPTIONS)
    plain = torch.optim.SGD(reference.parameters(), foreach=False, **OPTIONS)
    for step in range(3):
        x = torch.randn(size, *shape, dtype=torch.float64)
        calls = []
        for each, module, batch in ((optimizer, model, x[rank]), (plain, reference, x.flatten(0, 1))):
            each.zero_grad(set_to_none=step % 2 == 0)
            with heavy_calls() if replays else contextlib.nullcontext() as counted:
                (module(batch) - 1).square().mean().backward()
            calls.append(counted)
        assert not replays or count_of(calls[0]) > count_of(calls[1]), f"step {step} replayed nothing"
        plain.step()
        with (
            kernels_run(1, 1),
            mock.patch.object(Stepper, "_with_torch", autospec=True, side_effect=Stepper._with_torch) as slow,
        ):
            optimizer.step()
        assert not any(call.args[1]["param"].numel() for call in slow.call_args_list)


def storage_of_output(layer):
    """A list that gets a weak reference to the memory of each output of the layer."""
    found = []

    def note(module, args, output):
        with torch._C.DisableTorchFunction():  # a converted model would take the look for a write
            found.append(StorageWeakRef(output.untyped_storage()))

    layer.register_forward_hook(note)
    return found


def under_ddp(rank, size, bucket_view):
    reference = convolutional()
    model = accel.convert(SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(reference)))
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=bucket_view)
    follows_one_process(rank, size, wrapped, reference, (4, 3, 16, 16))
    assert_close(model.state_dict(), reference.state_dict())


@pytest.mark.parametrize("bucket_view", [False, True])
def test_under_ddp(ranks, bucket_view):
    ranks.run(under_ddp, bucket_view)


def under_ddp_with_a_budget(rank, size, norms, bucket_view):
    def block(index):
        has_norm = norms == "everywhere" or index == 0
        rest = (nn.BatchNorm2d(8), nn.ReLU(inplace=True)) if has_norm else (nn.GELU(),)
        return nn.Sequential(nn.Conv2d(8 if index else 3, 8, 3, padding=1), *rest)

    reference = nn.Sequential(*map(block, range(8)), nn.Conv2d(8, 1, 3)).double()
    count = 3 * sum(isinstance(module, nn.BatchNorm2d) for module in reference.modules())
    model = accel.convert(SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(reference)), budget=0)
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=bucket_view)
    with collectives(all_gather=count, all_reduce=count):  # for each step and norm, and none for a replay
        follows_one_process(rank, size, wrapped, reference, (4, 3, 16, 16), replays=True)
    assert_close(model.state_dict(), reference.state_dict())


@pytest.mark.parametrize(("norms", "bucket_view"), [("first", False), ("first", True), ("everywhere", False)])
def test_under_ddp_with_a_budget(two, norms, bucket_view):
    two.run(under_ddp_with_a_budget, norms, bucket_view)


def in_place_abn_under_ddp(rank, size):
    reference = convolutional(nn.BatchNorm2d(8), nn.LeakyReLU())
    model = convolutional(InPlaceABN(8), nn.Identity())
    model.load_state_dict(reference.state_dict())
    wrapped = DistributedDataParallel(accel.convert(SyncBatchNorm.convert_sync_batchnorm(model)))
    follows_one_process(rank, size, wrapped, reference, (4, 3, 16, 16))
    assert_close(model.state_dict(), reference.state_dict())


def test_in_place_abn_under_ddp(two):
    two.run(in_place_abn_under_ddp)


def rebuilds_without_a_collective(rank, size):
    model = accel.convert(SyncBatchNorm.convert_sync_batchnorm(convolutional()))
    activations = storage_of_output(model[2])
    with collectives(all_gather=1, all_reduce=1):
        y = model(torch.randn(4, 3, 16, 16, dtype=torch.float64))
        assert activations[0].expired()
        y.sum().backward()
    assert model[1].num_batches_tracked == 1


def test_sync_batch_norm_is_rebuilt_without_a_collective(two):
    two.run(rebuilds_without_a_collective)


def under_fsdp(rank, size, kind, converted_first):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    # The last layer has one row, so all ranks but the first get empty shards of it.
    if kind == "convolutional":
        reference, shape = convolutional(), (4, 3, 16, 16)
    else:
        layers = nn.Linear(8, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 64), nn.RMSNorm(64), nn.Linear(64, 1)
        reference, shape = nn.Sequential(*layers).double(), (128, 8)
    model = SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(reference))
    if converted_first:
        accel.convert(model)
    mesh = init_device_mesh("cpu", (size,))
    for layer in [layer for layer in model if list(layer.parameters())] + [model]:
        fully_shard(layer, mesh=mesh, reshard_after_forward=True)
    accel.convert(model)
    assert (list(model.parameters())[-1].to_local().numel() == 0) == (rank > 0)

    activations, freed = storage_of_output(model[2]), []
    model.register_forward_hook(lambda *_: freed.append(activations[-1].expired()))
    follows_one_process(rank, size, model, reference, shape)
    assert freed == [True] * 3
    assert_close([parameter.full_tensor() for parameter in model.parameters()], list(reference.parameters()))


@pytest.mark.parametrize(("kind", "converted_first"), [("convolutional", True), ("linear", True), ("linear", False)])
def test_under_fsdp(ranks, kind, converted_first):
    ranks.run(under_fsdp, kind, converted_first)


def blocks(dtype):
    """Each ends in a product that only the next one saves, by when FSDP2 has freed the weight that made it."""

    def block():
        layers = [layer for _ in range(5) for layer in (nn.Tanh(), nn.Linear(WIDTH, WIDTH))][1:]
        for layer in layers[::2]:
            nn.init.orthogonal_(layer.weight, 1.2)
        return nn.Sequential(*layers)

    return nn.Sequential(*(block() for _ in range(4))).to(dtype)


UNITS = {
    "blocks": lambda model: [*model, model],
    "layers": lambda model: [*(layer for block in model for layer in block[::2]), model],
    "nested": lambda model: [*(block[4] for block in model), *model, model],
    "some_blocks": lambda model: [model[0], model[2], model],
    "root": lambda model: [model],
}


def sharded(model, size, units, **options):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (size,))
    for unit in UNITS[units](model):
        fully_shard(unit, mesh=mesh, **{"reshard_after_forward": True} | options)
    return model


def under_fsdp_with_a_budget(rank, size, units, budget, reshard):
    reference = blocks(torch.float64)
    model = accel.convert(sharded(copy.deepcopy(reference), size, units, reshard_after_forward=reshard), budget=budget)
    # Where each product is a unit, the only node that could ask for it lies outside.
    follows_one_process(rank, size, model, reference, (256, WIDTH), replays=units != "layers")
    assert_close([parameter.full_tensor() for parameter in model.parameters()], list(reference.parameters()))


@pytest.mark.parametrize(
    ("units", "budget", "reshard"),
    [*((units, 0, True) for units in UNITS), ("blocks", 0.6, True), ("blocks", 0, False)],
)
def test_under_fsdp_with_a_budget(two, units, budget, reshard):
    two.run(under_fsdp_with_a_budget, units, budget, reshard)


def under_fsdp_in_half_precision(rank, size, units, how):
    """One process would round in another way, so the reference is plain FSDP2."""
    from torch.distributed.fsdp import MixedPrecisionPolicy

    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if how == "policy" else MixedPrecisionPolicy()
    unsharded = blocks(torch.float32)
    reference, model = (sharded(copy.deepcopy(unsharded), size, units, mp_policy=policy) for _ in range(2))
    accel.convert(model, budget=0)

    def gradients_and_calls(module, x):
        optimizer = torch.optim.SGD(module.parameters(), **OPTIONS)
        optimizer.zero_grad()
        with heavy_calls() as calls:
            with torch.autocast("cpu", torch.bfloat16, enabled=how == "autocast"):
                output = module(x)
            (output.float() - 1).square().mean().backward()
        optimizer.step()
        return [parameter.grad.to_local() for parameter in module.parameters()], count_of(calls)

    for step in range(3):
        x = torch.randn(size, 256, WIDTH)[rank]
        (expected, plain_calls), (found, calls) = (gradients_and_calls(each, x) for each in (reference, model))
        assert_close(found, expected, rtol=0, atol=0)
        assert calls > plain_calls, f"step {step} replayed nothing"


@pytest.mark.parametrize(("units", "how"), [("nested", "policy"), ("blocks", "autocast")])
def test_under_fsdp_with_a_budget_in_half_precision(two, units, how):
    two.run(under_fsdp_in_half_precision, units, how)


@pytest.mark.slow
def test_the_example_follows_one_process():
    script = ROOT / "examples" / "ddp.py"
    # torchrun's own store would listen on every interface. So start the ranks as it does, with a store on loopback.
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        store = torch.distributed.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    settings = {
        "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True",
        "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT),
    }  # fmt: skip
    processes = [
        subprocess.Popen(
            [sys.executable, script], env=os.environ | settings | {"RANK": rank, "LOCAL_RANK": rank},
            stdout=subprocess.PIPE, text=True,
        )
        for rank in "01"
    ]  # fmt: skip
    try:
        output, _ = (process.communicate(timeout=TIMEOUT)[0] for process in processes)
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]

    example = runpy.run_path(str(script))
    model, expected = example["make_model"](), []
    optimizer = torch.optim.SGD(model.parameters(), **example["SGD_OPTIONS"])
    for images, labels in example["batches"]():
        expected.append(nn.functional.cross_entropy(model(images), labels))
        optimizer.zero_grad()
        expected[-1].backward()
        optimizer.step()
    losses = torch.tensor([float(line.split()[-1]) for line in output.splitlines() if line.startswith("step")])
    assert_close(losses, torch.stack(expected))
    assert losses[-1] < losses[0] / 2
