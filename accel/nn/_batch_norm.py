"""Batch norm across processes, and batch norm that keeps only its activated output."""

import copy
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .. import _torch
from .._comm import collectives
from .._ops.norms import batch_norm as ops
from .._runtime import gate
from .._runtime.scalars import plain


class SyncBatchNorm(_torch.BatchNormBase):
    """Batch norm over the joined batches of all ranks, on the CPU as well as on CUDA.

    It has the arguments and the state of `torch.nn.SyncBatchNorm`. A rank's batch may have any size, or be empty. The
    gradients of weight and bias are this rank's share, which DDP averages. Keeps its input for backward.

    - Training makes one collective in forward and one in backward. `convert` rebuilds the output without another.
    - Eval mode makes no collective. With no process group it is plain batch norm.
    - It raises in a training `DataParallel` replica, and across ranks under `torch.func`, forward-mode AD and
      `is_grads_batched`. Double backward and `torch.compile` work.
    - Each call has a higher fixed cost than torch's batch norm, which shows on small tensors.

    >>> norm = accel.nn.SyncBatchNorm(1, momentum=None)
    >>> norm(torch.tensor([[9999.0], [10000.0], [10001.0]])).detach().flatten()
    tensor([-1.2247,  0.0000,  1.2247])
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: "torch.distributed.ProcessGroup | None" = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        self.process_group = process_group
        if not bias:
            self.register_parameter("bias", None)

    def forward(self, input: Tensor) -> Tensor:
        return _forward(self, input, _is_synced(self), "identity", 0.0, keeps_output=False)

    @classmethod
    def convert_sync_batchnorm(
        cls, module: nn.Module, process_group: "torch.distributed.ProcessGroup | None" = None
    ) -> nn.Module:
        """Replaces each batch norm by this class and each `InPlaceABN` by `InPlaceABNSync`, and returns the module.

        The new layers have the old ones' mode, hooks, and parameter and buffer objects, so an optimizer stays valid.
        A layer with its own `forward` or `train`, or with a parametrization, would lose that. So it raises, and then no
        layer is replaced.
        """
        if not isinstance(module, nn.Module):
            raise TypeError(f"module must be a torch.nn.Module, not {module!r}")
        layers = {}
        for name, layer in module.named_modules():
            if isinstance(layer, (_torch.BatchNormBase, InPlaceABN)):
                layers[id(layer)] = _synced_twin(name or "module", layer, cls, process_group)
        for parent in [*module.modules(), *layers.values()]:
            for name, child in _torch.children_of(parent):
                if id(child) in layers:
                    parent.add_module(name, layers[id(child)])
        return layers.get(id(module), module)


class InPlaceABN(_torch.NormBase):  # no batch norm to torch, whose converter would drop the activation
    """Batch norm and `"leaky_relu"`, `"elu"` or `"identity"` in one (Rota Bulò et al. 2018).

    It loads the state of a `BatchNorm2d`. `activation_param` is the slope, or ELU's alpha. Despite its name it leaves
    its input as it is, so `x + abn(x)` is right. Keeps its output, which the next layer usually keeps anyway, and
    undoes it in backward; so that raises if the output was changed in place.

    It also keeps the input of each channel that cannot be undone precisely: one whose weight is near zero or small
    beside its bias, or whose ELU saturates. In half types that is most channels of an ELU. Finding those channels waits
    for the GPU; under CUDA graph capture it keeps the whole input instead.

    >>> accel.nn.InPlaceABN(1, activation_param=0.5)(torch.tensor([[1.0], [3.0]])).detach().flatten()
    tensor([-0.5000,  1.0000])
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        activation: str = "leaky_relu",
        activation_param: float = 0.01,
    ) -> None:
        _check_activation(activation, activation_param)
        super().__init__(num_features, eps, momentum, affine, track_running_stats)
        self.activation, self.activation_param = activation, activation_param

    def forward(self, input: Tensor) -> Tensor:
        _check_activation(self.activation, self.activation_param)
        synced = isinstance(self, InPlaceABNSync) and _is_synced(self)
        param = 0.0 if self.activation == "identity" else float(self.activation_param)
        return _forward(self, input, synced, self.activation, param, keeps_output=True)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activation={self.activation!r}, activation_param={self.activation_param}"


class InPlaceABNSync(InPlaceABN):
    """`InPlaceABN` over the joined batches of all ranks, with the collectives of `SyncBatchNorm`."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        activation: str = "leaky_relu",
        activation_param: float = 0.01,
        process_group: "torch.distributed.ProcessGroup | None" = None,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, activation, activation_param)
        self.process_group = process_group


def _check_activation(activation: str, param: float) -> None:
    if activation == "relu" or (activation == "leaky_relu" and param == 0):
        raise ValueError(
            f"activation={activation!r} with activation_param={param} cannot be undone. "
            "Use batch norm and ReLU, and accel.convert(model), which saves the same tensor"
        )
    if activation not in ("leaky_relu", "elu", "identity"):
        raise ValueError(f"activation must be 'leaky_relu', 'elu' or 'identity', not {activation!r}")
    if activation != "identity" and not 0 < param < math.inf:
        raise ValueError(f"activation_param must be positive and finite for {activation!r}, but is {param}")


def _synced_twin(name: str, layer: nn.Module, norm_class: type[nn.Module], group: collectives.Group) -> nn.Module:
    if any(map(nn.parameter.is_lazy, (*layer.parameters(), *layer.buffers()))):
        raise ValueError(f"{name} is a {type(layer).__name__} without a size yet: run one forward pass first")
    kind = InPlaceABNSync if isinstance(layer, InPlaceABN) else norm_class
    if lost := _own_behaviour(layer, kind):
        raise TypeError(
            f"{name} is a {type(layer).__name__} with its own {' and '.join(lost)}, which {kind.__name__} would lose: "
            "replace that layer yourself, or convert only the other parts of the model"
        )
    twin = kind.__new__(kind)
    state = {key: copy.copy(value) if isinstance(value, (dict, set)) else value for key, value in vars(layer).items()}
    vars(twin).update(state, process_group=group)
    return twin


def _own_behaviour(layer: nn.Module, kind: type[nn.Module]) -> list[str]:
    """What the layer does otherwise than a batch norm, as timm's do that have an activation inside."""
    known = kind, SyncBatchNorm, nn.BatchNorm2d, nn.SyncBatchNorm
    return [
        name
        for name in ("forward", "__call__", "train", "weight", "bias")  # a parametrization makes these two properties
        if all(getattr(type(layer), name, None) is not getattr(each, name, None) for each in known)
        or callable(vars(layer).get(name))
    ]


def _is_synced(layer: SyncBatchNorm | InPlaceABNSync) -> bool:
    if layer.training and _torch.is_replica(layer):
        raise RuntimeError(
            f"{type(layer).__name__} joins processes, not DataParallel replicas: use DistributedDataParallel (DDP)"
        )
    return layer.training and collectives.world_size(layer.process_group) > 1


def _check_input(x: Tensor, tensors: dict[str, Tensor | None]) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"input must be a tensor, not {x!r}")
    if x.dim() < 2:
        raise ValueError(f"expected at least 2D input (got {x.dim()}D input)")
    if x.shape[1] == 0:
        raise ValueError(f"the number of input channels should be non-zero, but input has shape {tuple(x.shape)}")
    if not x.is_floating_point() or x.layout != torch.strided:
        raise NotImplementedError(f"input must be a strided floating-point tensor, but is {x.layout} of {x.dtype}")
    for name, tensor in tensors.items():
        if tensor is None:
            continue
        if tensor.shape != (x.shape[1],):
            raise RuntimeError(f"input has {x.shape[1]} channels, but {name} has shape {tuple(tensor.shape)}")
        if tensor.device != x.device or tensor.dtype not in (x.dtype, torch.promote_types(x.dtype, torch.float32)):
            raise RuntimeError(f"input is {x.dtype} on {x.device}, but {name} is {tensor.dtype} on {tensor.device}")


def _forward(layer: Any, x: Tensor, synced: bool, activation: str, param: float, keeps_output: bool) -> Tensor:
    weight, bias = layer.weight, layer.bias
    tracks = layer.training and layer.track_running_stats
    mean, var = (layer.running_mean, layer.running_var) if tracks or not layer.training else (None, None)
    tensors = {"running_mean": mean, "running_var": var, "weight": weight, "bias": bias}
    _check_input(x, tensors)
    from_batch = layer.training or mean is None
    if not (layer.eps > 0 or (layer.eps == 0 and not from_batch)):
        raise ValueError(f"eps must be positive, but is {layer.eps}")
    if from_batch and not synced:
        ops.check_count(x.numel() // x.shape[1], x)

    batches = layer.num_batches_tracked if tracks else None
    eps, momentum = plain(layer.eps), plain(layer.momentum)
    if momentum is None:
        momentum = 0.0 if batches is None else 1 / (float(batches) + 1)
    present = [tensor for tensor in tensors.values() if tensor is not None]
    if synced or ((from_batch or keeps_output) and gate.serves_all(x, *present)):
        group = layer.process_group if synced else None
        settings = ops.BatchNormArguments(eps, from_batch, momentum, synced, group, activation, param, keeps_output)
        y = ops.batch_norm(x, weight, bias, None if mean is None or var is None else (mean, var), settings)
    else:
        if not from_batch and mean is not None and var is not None and gate.wants_grad(x, weight, bias):
            # torch's node saves them, and a training pass may come before it runs.
            mean, var = mean.clone(), var.clone()
        y = functional.batch_norm(x, mean, var, weight, bias, from_batch, momentum, eps)
        y = y if activation == "identity" else getattr(functional, activation)(y, param)
    if batches is not None:
        batches.add_(1)
    return y
