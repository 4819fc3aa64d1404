"""Which nodes of a backward pass must have run before a parameter may change.

A node that sends a gradient towards the parameter runs before that gradient is complete, so it needs no thought. Other
nodes may read the parameter too: they saved it detached, a replay for them reads it, or they run a checkpoint again.
A set of parameters is an int, with one bit for each.
"""

import functools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from .. import _torch
from .._core.graph import Slot
from .._core.nodes import marks_behind
from ._grad_mode import with_gradients
from ._reachable import reachable_tensors
from ._shards import own_part


@dataclass
class Uses:
    """What one backward pass does with an optimizer's parameters."""

    roots: list[Node]
    sharded: int = 0  # by FSDP2. The graph has stand-ins for them, and they get their gradients later
    leaves: dict[Node, int] = field(default_factory=dict)  # the nodes that accumulate their gradients
    reading_nodes: dict[int, list[Node]] = field(default_factory=dict)  # the other nodes to wait for, by what they read
    reentrant: int = 0  # a node may run a backward of its own through these, and so add to their gradients
    regions: list[int] = field(default_factory=list)  # what each piece of code that runs again may read

    @property
    def may_get_gradients(self) -> int:
        return functools.reduce(operator.or_, self.leaves.values(), self.reentrant)


def members(params: int) -> Iterator[int]:
    """The positions of the parameters in a set."""
    while params:
        position = params.bit_length() - 1
        params ^= 1 << position
        yield position


def uses_of(params: Sequence[Tensor], roots: Sequence[Any]) -> Uses:
    """`roots` are tensors or gradient edges."""
    with _torch.outside_torch_function():
        edges = [
            get_gradient_edge(root) if isinstance(root, Tensor) else root
            for root in roots
            if getattr(root, "requires_grad", True)
        ]
        return with_gradients(False, lambda: _Scan(params, Uses([edge.node for edge in edges])).run())


class _Scan:
    def __init__(self, params: Sequence[Tensor], uses: Uses) -> None:
        self.uses = uses
        self.by_identity: dict[int, int] = {}
        self.by_storage: dict[int, int] = {}
        self.below: dict[Node, int] = {}  # the parameters that each node sends gradients towards
        self.behind: dict[object, int] = {}  # see `marks_behind`
        self.by_hook: dict[object, int] = {}
        gathered = _torch.gathered_by_fsdp2()
        for position, param in enumerate(params):
            bit = 1 << position
            uses.sharded |= bit * (id(param) in gathered)
            for tensor in (param, gathered.get(id(param))):
                if tensor is not None:
                    self.by_identity[id(tensor)] = bit
                    if (address := _address_of(tensor)) is not None:
                        self.by_storage[address] = self.by_storage.get(address, 0) | bit

    def run(self) -> Uses:
        for root in self.uses.roots:
            self.walk(root)
        for node, below in list(self.below.items()):
            if isinstance(node, _torch.AccumulateGrad):
                if below:
                    self.uses.leaves[node] = below
            elif (reads := self.saved_by(node) | self.held_by(node)) & ~below:
                self.uses.reading_nodes.setdefault(reads, []).append(node)
        return self.uses

    def walk(self, root: Node) -> int:
        """Fills in `below`. A loop, since graphs are deep."""
        below = self.below
        waiting: list[tuple[Any, list[Node] | None]] = [(root, None)]
        while waiting:
            node, following = waiting.pop()
            if following is not None:
                params = self.by_identity.get(id(node.variable), 0) if isinstance(node, _torch.AccumulateGrad) else 0
                for each in following:
                    params |= below[each]
                below[node] = params
            elif node not in below:
                following = [each for each, _ in node.next_functions if each is not None]
                waiting.append((node, following))
                waiting += [(each, None) for each in following]
        return below[root]

    def sharing_memory(self, tensor: Tensor | None) -> int:
        return 0 if tensor is None else self.by_storage.get(_address_of(tensor) or 0, 0)

    def read_for(self, thing: object) -> int:
        if isinstance(thing, Slot):
            return marks_behind(thing, self.sharing_memory, self.behind)
        if thing is None or isinstance(thing, Tensor):
            return self.sharing_memory(thing)
        params = 0
        for each in reachable_tensors(thing):
            params |= self.read_for(each)
        return params

    def saved_by(self, node: Node) -> int:
        params = 0
        for packed, hook in map(_torch.packed_and_hook, _torch.all_saved(node)):
            params |= self.read_for(packed)
            if hook is not None and not isinstance(packed, Slot):
                if hook not in self.by_hook:
                    self.by_hook[hook] = self.read_for(hook)
                    self.uses.regions.append(self.by_hook[hook])
                params |= self.by_hook[hook]
        return params

    def held_by(self, node: Node) -> int:
        """For a Function: through its `ctx`, code and hooks. It may differentiate what it holds, as checkpoints do."""
        if (code := _torch.backward_of(node)) is None:
            return 0
        params = 0
        for each in reachable_tensors([vars(node), code, _torch.module_hooks_on(node)]):
            params |= self.read_for(each)
            if isinstance(each, Tensor) and each.grad_fn is not None:
                params |= self.walk(each.grad_fn)
        if params:
            self.uses.reentrant |= params
            self.uses.regions.append(params)
        return params


def _address_of(tensor: Tensor) -> int | None:
    tensor = own_part(tensor)
    return _torch.storage_address(tensor) if _torch.has_storage(tensor) else None
