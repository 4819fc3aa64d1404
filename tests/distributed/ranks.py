"""Real gloo processes on the loopback interface, which stay up and run one check after another."""

import contextlib
import datetime
import multiprocessing
import multiprocessing.connection
import os
import socket
import tempfile
import time
import traceback
from unittest import mock

import torch
from torch import distributed as dist

TIMEOUT = 120  # seconds for one check, compiling included
LOOPBACK = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))


def _serve(rank, size, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=TIMEOUT)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=size, timeout=timeout)
    while True:
        check, args = pipe.recv()
        torch.manual_seed(0)
        try:
            check(rank, size, *args)
        except BaseException:  # pytest's failures are no Exceptions
            pipe.send(f"rank {rank}: {traceback.format_exc()}")
        else:
            pipe.send(None)


class Ranks:
    def __init__(self, size):
        self.size, self.processes, self.pipes = size, [], []

    def _start(self):
        context = multiprocessing.get_context("spawn")
        self.folder = tempfile.TemporaryDirectory()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            args = rank, self.size, f"{self.folder.name}/store", theirs
            self.processes.append(context.Process(target=_serve, args=args, daemon=True))
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()

    def run(self, check, *args, dying=None):
        """Calls `check(rank, size, *args)` on every rank. After a failure, the next check gets fresh processes."""
        if not self.processes:
            self._start()
        try:
            for pipe in self.pipes:
                pipe.send((check, args))
            waiting = [pipe for rank, pipe in enumerate(self.pipes) if rank != dying]
            deadline = time.monotonic() + TIMEOUT
            while waiting:
                ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
                assert ready, f"{len(waiting)} ranks hang"
                waiting.remove(ready[0])
                failure = ready[0].recv()
                assert failure is None, failure
        except BaseException:
            self.stop()
            raise
        if dying is not None:
            self.stop()

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        if self.processes:
            self.folder.cleanup()
        self.processes, self.pipes = [], []


@contextlib.contextmanager
def collectives(**expected):
    """Fails unless the block starts exactly these collectives."""
    with contextlib.ExitStack() as stack:
        spies = {
            name: stack.enter_context(mock.patch.object(dist, name, wraps=getattr(dist, name)))
            for name in ("all_reduce", "all_gather", "broadcast")
        }
        yield
    counts = {name: spy.call_count for name, spy in spies.items() if spy.call_count}
    assert counts == expected, counts
