"""Calls that go to one of accel's masked ops, which takes the same arguments and tells the recorder its formula.

dropout and rrelu are not here: they must draw torch's own numbers.
"""

from collections.abc import Callable

import torch.nn.functional as TF
from torch import Tensor

from ..._host import views
from ..._ops.masked import activations, bounds, pooling, selection
from ..._ops.masked.function import apply
from ..._rules import masked as rules
from .declaration import Declaration


def _relu(input: Tensor, inplace: bool = False) -> Tensor:
    """The commonest does not pass the gate twice: the recorder has asked all that is not about the tensor."""
    if input.requires_grad and views.real_device(input) is not None:
        return apply(rules.relu, (input,), (), inplace)
    return TF.relu(input, inplace)


def _where_as_method(input: Tensor, condition: Tensor, other: Tensor | float) -> Tensor:
    return selection.where(condition, input, other)


def _operands(result: Tensor, *args: object, **__: object) -> tuple[object, ...]:
    return tuple(each for each in args if isinstance(each, Tensor))


def _masks(result: Tensor, *args: object, **__: object) -> list[Tensor]:
    return [each for each in args if isinstance(each, Tensor) and not each.is_floating_point()]


def _input_and_indices(result: Tensor, input: Tensor, *_: object, **__: object) -> tuple[Tensor, int]:
    return input, 8 * result.numel()


def _comparisons(*_: object, **__: object) -> int:
    return 4


def _of_the_same_name(*routes: Callable[..., object], **traits: object) -> list[Declaration]:
    return [Declaration(route.__name__, route=route, **traits) for route in routes]  # type: ignore[arg-type]


DECLARATIONS = [
    Declaration("relu", continuous=True, saves_result=True, route=_relu, repeats=True),
    Declaration("relu_", continuous=True, saves_result=True, route=activations.relu_, repeats=True),
    *_of_the_same_name(activations.leaky_relu, activations.leaky_relu_, continuous=True, repeats=True),
    *_of_the_same_name(
        activations.relu6, activations.hardtanh, activations.hardtanh_, activations.hardsigmoid, activations.softshrink,
        activations.abs_,
        continuous=True, saves_copy=True, repeats=True,
    ),
    *_of_the_same_name(
        activations.threshold, activations.threshold_, activations.hardshrink, saves_copy=True, repeats=True
    ),
    *_of_the_same_name(
        bounds.clamp, bounds.clamp_, bounds.clamp_min, bounds.clamp_min_, bounds.clamp_max, bounds.clamp_max_,
        bounds.clip, bounds.clip_,
        continuous=True, saves_copy=True, repeats=True,
    ),
    *_of_the_same_name(
        bounds.maximum, bounds.minimum, continuous=True, saves_copy=True, repeats=True, torch_keeps=_operands
    ),
    *_of_the_same_name(bounds.max, bounds.min, from_one_run=True, saves_copy=True, repeats=True, torch_keeps=_operands),
    Declaration("abs absolute __abs__", continuous=True, route=activations.abs, repeats=True),
    Declaration("torch.where", continuous=True, route=selection.where, repeats=True, torch_keeps=_masks),
    Declaration("Tensor.where", continuous=True, route=_where_as_method, repeats=True, torch_keeps=_masks),
    *_of_the_same_name(
        selection.masked_fill, selection.masked_fill_, continuous=True, repeats=True, torch_keeps=_masks
    ),
    *_of_the_same_name(selection.masked_select, selection.masked_scatter, selection.masked_scatter_, continuous=True),
    *_of_the_same_name(
        pooling.max_pool1d, pooling.max_pool2d, pooling.max_pool3d,
        continuous=True, products=_comparisons, torch_keeps=_input_and_indices,
    ),
]  # fmt: skip
