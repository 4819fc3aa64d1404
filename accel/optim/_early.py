"""The hooks of one backward pass, which step each parameter once nothing is left that needs it."""

import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from .. import _torch
from .._host import interrupts
from ._grad_mode import with_gradients
from ._graph import Uses, members
from ._shards import own_part, sharding_of

# Gradients are stepped together up to a 32nd of them all, and up to this many bytes: each call costs the host some
# 100 µs besides its kernels.
_LARGEST_BUCKET = 16 * 2**20


def bucket_bytes(of_all_gradients: int) -> int:
    return min(of_all_gradients // 32, _LARGEST_BUCKET)


@dataclass
class _Wait:
    """Some parameters wait for so many nodes."""

    params: int
    nodes: int


@dataclass
class _Queue:
    positions: list[int] = field(default_factory=list)
    nbytes: int = 0


class EarlySteps:
    """`step` takes positions in `params`. Whatever is in doubt is not given to it, and so waits for the end."""

    def __init__(self, params: Sequence[Tensor], uses: Uses, step: Callable[[list[int]], list[int]]) -> None:
        self.params, self.uses, self.step = params, uses, step
        self.stepped: list[int] = []
        self.waits = [0] * len(params)  # for each parameter, how many are open
        self.queues: dict[object, _Queue] = {}  # of complete gradients, by the streams that they are complete on
        self.sizes = with_gradients(False, lambda: list(map(_own_bytes, params)))
        self.bucket_bytes = bucket_bytes(sum(self.sizes))
        self.gpus = sorted({param.get_device() for param in params if param.is_cuda})
        self.lock = threading.Lock()  # autograd has a thread for each device
        self.outer_pass: int | None = None
        self.streams_seen: set[object] = set()
        self.hooks: list[RemovableHandle] = []
        self.is_over = False

    def run(self, backward: Callable[[], object]) -> None:
        interrupts.call_then(self._remove_hooks, self._run_with_hooks, backward)

    def _run_with_hooks(self, backward: Callable[[], object]) -> None:
        uses = self.uses
        for root in uses.roots:
            self.hooks.append(root.register_prehook(self._note_pass))
        leaves = [(param, [node]) for node, param in uses.leaves.items()]
        for params, nodes in (*leaves, *uses.reading_nodes.items()):
            hook = functools.partial(self._after_node, _Wait(params, len(nodes)))
            for position in members(params):
                self.waits[position] += 1
            for node in nodes:
                self.hooks.append(node.register_hook(hook))
        for position in members(uses.sharded):
            if (param := self.params[position]).requires_grad and not _is_offloaded(param):
                hook = functools.partial(self._after_reduction, position)
                self.hooks.append(param.register_post_accumulate_grad_hook(hook))
        backward()

    def _remove_hooks(self) -> None:
        self.is_over = True  # for a hook whose handle Ctrl-C has lost
        for hook in self.hooks:
            hook.remove()

    def _note_pass(self, _: object) -> None:
        if self.outer_pass is None:
            self.outer_pass = _torch.current_backward()

    def _after_node(self, wait: _Wait, *_: object) -> None:
        if _torch.current_backward() != self.outer_pass:  # a reentrant checkpoint shares the leaves
            return
        with self.lock:
            streams = self._current_streams()
            self.streams_seen.add(streams)
            wait.nodes -= 1
            for position in members(0 if wait.nodes else wait.params):
                self.waits[position] -= 1
                is_ready = not self.waits[position] and not self.uses.sharded >> position & 1
                if is_ready and len(self.streams_seen) == 1:  # else another stream may still be reading it
                    self._enqueue(position, streams)

    def _after_reduction(self, position: int, param: Tensor) -> None:
        """FSDP2 calls this on a stream of its own, which has waited for the nodes that ran.

        While a node is left, it may gather the parameter again, or hand over a further part of the gradient.
        """
        with self.lock:
            if not self.waits[position] and param.grad is not None:
                self.waits[position] = -1
                if param.is_cuda:  # the gradient may come from yet another, and is about to be freed
                    own_part(param.grad).record_stream(torch.cuda.current_stream(param.device))
                self._enqueue(position, self._current_streams())

    def _current_streams(self) -> tuple[object, ...]:
        return tuple(map(torch.cuda.current_stream, self.gpus))

    def _enqueue(self, position: int, streams: object) -> None:
        if self.is_over or self.params[position].grad is None:
            return
        queue = self.queues.setdefault(streams, _Queue())
        queue.positions.append(position)
        queue.nbytes += self.sizes[position]
        if queue.nbytes >= self.bucket_bytes:
            del self.queues[streams]
            self.stepped += self.step(sorted(queue.positions))


def _own_bytes(param: Tensor) -> int:
    return own_part(param).nbytes if param.layout == torch.strided else 0


def _is_offloaded(param: Any) -> bool:
    """Its gradient may then still be on its way to the host."""
    sharding = sharding_of(param)
    return sharding is not None and sharding.mesh.device_type != param.device.type
