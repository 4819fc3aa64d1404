"""Trains a small convolutional net with DDP, SyncBatchNorm, `convert` and FusedSGD.

    torchrun --nproc-per-node 2 examples/ddp.py

It uses NCCL if there is a GPU for each process, and otherwise gloo on the CPU. The ranks share each batch, so the
losses are those of one process, whatever their number.
"""

import os
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.nn.parallel import DistributedDataParallel

import accel

STEPS, BATCH, CLASSES = 12, 32, 4
SGD_OPTIONS = {"lr": 0.1, "momentum": 0.9, "weight_decay": 1e-4}


def make_model() -> nn.Module:
    torch.manual_seed(0)
    layers: list[nn.Module] = []
    for channels in (3, 16):
        layers += [nn.Conv2d(channels, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.SiLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, CLASSES))


def batches() -> Iterator[tuple[Tensor, Tensor]]:
    """Noisy images with a faint tint that tells their class."""
    generator = torch.Generator().manual_seed(0)
    tints = torch.randn(CLASSES, 3, 1, 1, generator=generator) / 2
    for _ in range(STEPS):
        labels = torch.randint(CLASSES, (BATCH,), generator=generator)
        yield torch.randn(BATCH, 3, 16, 16, generator=generator) + tints[labels], labels


def train(device: torch.device) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    model = accel.nn.SyncBatchNorm.convert_sync_batchnorm(make_model()).to(device)
    model = DistributedDataParallel(accel.convert(model), gradient_as_bucket_view=True)
    optimizer = accel.optim.FusedSGD(model.parameters(), **SGD_OPTIONS)
    for step, batch in enumerate(batches()):
        images, labels = (tensor.tensor_split(ranks)[rank].to(device) for tensor in batch)
        share = nn.functional.cross_entropy(model(images), labels, reduction="sum") / BATCH
        optimizer.zero_grad()
        (share * ranks).backward()  # DDP averages the gradients, and the shares should add up
        optimizer.step()
        loss = accel.distributed.all_reduce(share.detach())
        if rank == 0:
            print(f"step {step:2} loss {loss.item():.6f}", flush=True)


def main() -> None:
    if "RANK" not in os.environ:
        raise SystemExit("start it with: torchrun --nproc-per-node 2 examples/ddp.py")
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        train(device)
        dist.barrier()  # or Python may shut down while one of gloo's threads still frees a tensor, which aborts
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
