import datetime
import os
import signal

import pytest
import torch
from torch import distributed as dist

from accel import distributed
from accel.nn._batch_norm import SyncBatchNorm


def survivors_get_errors(rank, size):
    tensors = [torch.ones(100) for _ in range(5)]
    calls = [
        lambda group: distributed.all_reduce_coalesced(tensors, group, buffer_size=800),
        lambda group: distributed.broadcast_coalesced(tensors, size - 1, group, buffer_size=800),
        lambda group: distributed.all_gather(tensors[0], group=group),
        lambda group: SyncBatchNorm(3, process_group=group)(torch.randn(4, 3)),
        lambda group: pending.sum().backward(),
    ]
    # A group for each call, since a failure breaks it. A rank that waits for another survivor needs the time-out.
    groups = []
    for _ in calls:
        dist.barrier()
        groups.append(dist.new_group(timeout=datetime.timedelta(seconds=2)))
    SyncBatchNorm(3)(torch.randn(4, 3))  # compiling must not count against that time-out
    dist.barrier()
    pending = SyncBatchNorm(3, process_group=groups[-1])(torch.randn(4, 3))
    dist.barrier()
    if rank == size - 1:
        os.kill(os.getpid(), signal.SIGKILL)
    for call, group in zip(calls, groups, strict=True):
        with pytest.raises(RuntimeError, match=r"(?i)connection|timed out|timeout|pipe|socket"):
            call(group)


def test_the_others_get_an_error_and_do_not_hang(ranks):
    ranks.run(survivors_get_errors, dying=ranks.size - 1)
