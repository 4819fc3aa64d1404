"""Whether a GradScaler has scaled a loss."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from ._instances import Instances

_NEAREST_NODES = 16  # a loss may yet be divided, or added to another
_scalers = Instances(torch.amp.GradScaler)


def is_scaled(roots: Sequence[Any], grads: Sequence[Tensor | None]) -> bool:
    """`roots` are tensors or gradient edges, and `grads` their gradients."""
    scales = [scale for scaler in _scalers.find() if (scale := _torch.scale_of(scaler)) is not None]
    if not scales:
        return False
    with _torch.outside_torch_function():
        nodes = [root.grad_fn if isinstance(root, Tensor) else root.node for root in roots]
        for node in nodes:  # it grows meanwhile
            if node is not None and len(nodes) < len(roots) + _NEAREST_NODES:
                nodes += [following for following, _ in node.next_functions if following is not None]
        products = [node for node in nodes if type(node).__name__ == "MulBackward0"]
        factors = [_torch.packed_and_hook(saved)[0] for node in products for saved in _torch.all_saved(node)]
        numbers = [each for each in (*factors, *grads) if type(each) is Tensor and each.numel() == 1]
        # By value, as the scaler gives a list of losses a copy. That waits for a GPU, as the scaler's own step does.
        return any(number is scale or number.item() == scale.item() != 1 for scale in scales for number in numbers)
