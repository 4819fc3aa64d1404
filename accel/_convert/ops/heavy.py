"""Matrix products, convolutions and losses. They are never replayed, but take rebuilt inputs."""

from torch import Tensor

from .declaration import Declaration, to_half


def _weight_is_frozen(input: Tensor, weight: Tensor, *_: object, **__: object) -> bool:
    return not weight.requires_grad


DECLARATIONS = [
    Declaration(
        "linear matmul __matmul__ __rmatmul__ mm bmm addmm baddbmm",
        saves_only_inputs=True, smooth=True, autocast=to_half,
    ),
    Declaration(
        "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d",
        saves_only_inputs=True, smooth=True, reads_only_shape=_weight_is_frozen, autocast=to_half,
    ),
    Declaration("addbmm mv addmv einsum tensordot bilinear convolution var mse_loss", smooth=True),
]  # fmt: skip
