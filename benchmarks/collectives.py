"""Times `all_reduce_coalesced` on two gloo ranks over the loopback interface: python benchmarks/collectives.py

A figure is the median of accel's time over the peer's. The two take turns, and take turns at going first.
"""

import datetime
import os
import socket
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable

import torch
from torch import distributed as dist

import accel

RANKS, TENSORS, ELEMENTS, ROUNDS = 2, 1000, 256, 8


def seconds(run: Callable[[], object]) -> float:
    dist.barrier()
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def time_ratio(ours: Callable[[], object], theirs: Callable[[], object]) -> float:
    ours(), theirs()
    ratios = []
    for index in range(ROUNDS):
        times = {run: seconds(run) for run in ((ours, theirs) if index % 2 else (theirs, ours))}
        ratios.append(times[ours] / times[theirs])
    return statistics.median(ratios)


def measure(rank: int, store: str) -> None:
    torch.set_num_threads(1)  # as torchrun does
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=RANKS, timeout=timeout)
    warnings.filterwarnings("ignore", ".*all_reduce_coalesced.*deprecated")
    tensors = [torch.zeros(ELEMENTS) for _ in range(TENSORS)]
    peers: dict[str, Callable[[], object]] = {
        "one all_reduce per tensor": lambda: [dist.all_reduce(tensor) for tensor in tensors],
        "torch's all_reduce_coalesced": lambda: dist.all_reduce_coalesced(tensors),
    }
    for name, peer in peers.items():
        ratio = time_ratio(lambda: accel.distributed.all_reduce_coalesced(tensors), peer)
        if rank == 0:
            print(f"all_reduce_coalesced, {TENSORS} x {ELEMENTS} floats: {ratio:.3f} of {name}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(measure, (f"{folder}/store",), nprocs=RANKS)
