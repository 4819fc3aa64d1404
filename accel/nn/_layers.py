"""torch's layers over accel's functions. Arguments and state dicts are inherited."""

from typing import Any

from torch import Tensor, nn

from . import functional as F


def _pool_settings(pool: Any) -> tuple[Any, ...]:
    return pool.kernel_size, pool.stride, pool.padding, pool.dilation, pool.ceil_mode, pool.return_indices


class ReLU(nn.ReLU):
    """`torch.nn.ReLU`, keeping 1 bit per element."""

    def forward(self, input: Tensor) -> Tensor:
        return F.relu(input, self.inplace)


class ReLU6(nn.ReLU6):
    """`torch.nn.ReLU6`, keeping 1 bit per element."""

    def forward(self, input: Tensor) -> Tensor:
        return F.hardtanh(input, self.min_val, self.max_val, self.inplace)


class LeakyReLU(nn.LeakyReLU):
    """`torch.nn.LeakyReLU`, keeping 1 bit per element."""

    def forward(self, input: Tensor) -> Tensor:
        return F.leaky_relu(input, self.negative_slope, self.inplace)


class RReLU(nn.RReLU):
    """`torch.nn.RReLU`, keeping 1 bit per element and a seed. Its random stream is its own."""

    def forward(self, input: Tensor) -> Tensor:
        return F.rrelu(input, self.lower, self.upper, self.training, self.inplace)


class Hardtanh(nn.Hardtanh):
    """`torch.nn.Hardtanh`, keeping 1 bit per element."""

    def forward(self, input: Tensor) -> Tensor:
        return F.hardtanh(input, self.min_val, self.max_val, self.inplace)


class Threshold(nn.Threshold):
    """`torch.nn.Threshold`, keeping 1 bit per element."""

    def forward(self, input: Tensor) -> Tensor:
        return F.threshold(input, self.threshold, self.value, self.inplace)


class Hardsigmoid(nn.Hardsigmoid):
    """`torch.nn.Hardsigmoid`, keeping 1 bit per element."""

    def forward(self, input: Tensor) -> Tensor:
        return F.hardsigmoid(input, self.inplace)


class Hardshrink(nn.Hardshrink):
    """`torch.nn.Hardshrink`, keeping 1 bit per element."""

    def forward(self, input: Tensor) -> Tensor:
        return F.hardshrink(input, self.lambd)


class Softshrink(nn.Softshrink):
    """`torch.nn.Softshrink`, keeping 1 bit per element."""

    def forward(self, input: Tensor) -> Tensor:
        return F.softshrink(input, self.lambd)


class Dropout(nn.Dropout):
    """`torch.nn.Dropout`, keeping a seed only. Its random stream is its own."""

    def forward(self, input: Tensor) -> Tensor:
        return F.dropout(input, self.p, self.training, self.inplace)


class Softplus(nn.Softplus):
    """`torch.nn.Softplus`, with vectorised exponentials."""

    def forward(self, input: Tensor) -> Tensor:
        return F.softplus(input, self.beta, self.threshold)


class Softmax(nn.Softmax):
    """`torch.nn.Softmax`, with vectorised exponentials."""

    def forward(self, input: Tensor) -> Tensor:
        return F.softmax(input, self.dim, _stacklevel=5)


class Softmin(nn.Softmin):
    """`torch.nn.Softmin`, with vectorised exponentials."""

    def forward(self, input: Tensor) -> Tensor:
        return F.softmin(input, self.dim, _stacklevel=5)


class LogSoftmax(nn.LogSoftmax):
    """`torch.nn.LogSoftmax`, with vectorised exponentials."""

    def forward(self, input: Tensor) -> Tensor:
        return F.log_softmax(input, self.dim, _stacklevel=5)


class Linear(nn.Linear):
    """`torch.nn.Linear`. It saves nothing: torch's already keeps only what the wanted gradients need."""

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight, self.bias)


class MaxPool1d(nn.MaxPool1d):
    """`torch.nn.MaxPool1d`, keeping a few bits per output, and not its input."""

    def forward(self, input: Tensor) -> Any:
        return F.max_pool1d(input, *_pool_settings(self))


class MaxPool2d(nn.MaxPool2d):
    """`torch.nn.MaxPool2d`, keeping a few bits per output, and not its input."""

    def forward(self, input: Tensor) -> Any:
        return F.max_pool2d(input, *_pool_settings(self))


class MaxPool3d(nn.MaxPool3d):
    """`torch.nn.MaxPool3d`, keeping a few bits per output, and not its input."""

    def forward(self, input: Tensor) -> Any:
        return F.max_pool3d(input, *_pool_settings(self))


class SwiGLU(nn.Module):
    """silu(first half) * second half along `dim`, keeping its input only."""

    def __init__(self, dim: int = -1) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, input: Tensor) -> Tensor:
        return F.swiglu(input, self.dim)

    def extra_repr(self) -> str:
        return f"dim={self.dim}"


class CrossEntropyLoss(nn.CrossEntropyLoss):
    """`torch.nn.CrossEntropyLoss`, keeping the logits and each row's log-sum-exp."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(
            input, target, self.weight, ignore_index=self.ignore_index, reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )  # fmt: skip
