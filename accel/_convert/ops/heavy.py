"""Matrix products, convolutions and the like. They take rebuilt inputs, and only a budget replays them."""

import math

from torch import Tensor

from ..._host.tensors import tensors_in
from . import footprints, settings
from .declaration import Declaration, to_half


def _weight_is_frozen(input: Tensor, weight: Tensor, *_: object, **__: object) -> bool:
    return not weight.requires_grad


def _row_length(first: Tensor, /, *_: object, **__: object) -> int:
    return first.shape[-1]


def _row_length_of_the_second(input: Tensor, *factors: Tensor, **named: object) -> int:
    return tensors_in((factors, named))[-2].shape[-1]


def _filter_size(input: Tensor, weight: Tensor, *_: object, **__: object) -> int:
    return weight.numel() // weight.shape[0]


def _guessed_length(*args: object, **kwargs: object) -> float:
    """A guess for any contraction: the product of each operand's longest dim, but for the longest of all."""
    lengths = sorted(max(each.shape, default=1) for each in tensors_in((args, kwargs)))
    return math.prod(lengths[:-1]) or 1


def _a_few(*_: object, **__: object) -> int:
    return 16


def _weights_for_each_output(*args: object, **kwargs: object) -> float:
    """Of a recurrent layer. The second of its weights has a column for each output."""
    weights = [each for each in args if isinstance(each, (list, tuple))][-1]
    return sum(each.numel() for each in weights) / weights[1].shape[-1]


def _draws_from_torchs_generator(input: Tensor, *args: object, **kwargs: object) -> bool:
    """cuDNN's dropout between recurrent layers has a state of its own."""
    return input.is_cpu or not any(type(each) is float and each > 0 for each in args)


_PRODUCT = Declaration(
    "mm bmm",
    saves_only_inputs=True, smooth=True, autocast=to_half, products=_row_length, settings=settings.OF_PRODUCTS,
    footprint=footprints.of_product,
)  # fmt: skip
# oneDNN reorders the operands of a convolution, and cuDNN takes a workspace.
_CONVOLUTION = Declaration(
    "conv1d conv2d conv3d",
    saves_only_inputs=True, smooth=True, reads_only_shape=_weight_is_frozen, autocast=to_half, products=_filter_size,
    settings=settings.OF_CONVOLUTIONS, workspace=1, varies=True, footprint=footprints.of_convolution,
)  # fmt: skip

DECLARATIONS = [
    _PRODUCT,
    _PRODUCT.but("linear", footprint=footprints.of_linear),
    _PRODUCT.but("__rmatmul__", footprint=None),
    _PRODUCT.but("matmul __matmul__", flattens_batches=True),
    _PRODUCT.but("addmm baddbmm", products=_row_length_of_the_second, footprint=footprints.of_added_product),
    _PRODUCT.but("F.grouped_mm torch._grouped_mm", saves_only_inputs=False, autocast=None),
    _CONVOLUTION,
    _CONVOLUTION.but(
        "conv_transpose1d conv_transpose2d conv_transpose3d", footprint=footprints.of_transposed_convolution
    ),
    Declaration("einsum tensordot bilinear", smooth=True, products=_guessed_length, settings=settings.OF_PRODUCTS),
    Declaration("F.unfold F.fold grid_sample local_response_norm", continuous=True, products=_a_few),
    Declaration("cumsum", smooth=True, products=_a_few, varies=True),
    Declaration(
        "torch.lstm torch.gru torch.rnn_tanh torch.rnn_relu",
        continuous=True,
        products=_weights_for_each_output,
        draws=True,
        pure=_draws_from_torchs_generator,
        varies=True,
        settings=settings.ALL,
        workspace=1,
    ),
    Declaration("addbmm mv addmv var mse_loss", smooth=True, work=8, settings=settings.OF_PRODUCTS),
    Declaration("convolution", smooth=True, work=64, varies=True, settings=settings.OF_CONVOLUTIONS),
]
