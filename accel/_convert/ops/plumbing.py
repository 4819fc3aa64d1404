"""Calls that compute nothing: questions about a tensor, views, and copies."""

from ..._core.calls import Effect
from ..._core.graph import Op
from ..._core.replay import Expression
from ..._rules import arithmetic
from .declaration import Declaration, Term


def _copy(op: Op, input: Term) -> Expression:
    return Expression(arithmetic.copy, (input,), op.result)


DECLARATIONS = [
    Declaration(
        """
        Tensor.shape Tensor.dtype Tensor.device ndim Tensor.layout requires_grad grad_fn grad is_leaf is_cuda is_cpu
        is_meta is_sparse is_nested is_mps is_xpu is_quantized is_mkldnn itemsize nbytes output_nr retains_grad _version
        _base _backward_hooks size dim ndimension numel nelement stride storage_offset element_size get_device
        is_contiguous is_floating_point is_complex is_neg is_conj is_inference dim_order register_hook retain_grad item
        tolist __len__ Tensor.__hash__ Tensor.__repr__ Tensor.__format__ __bool__ __int__ __float__ __index__
        _C._set_grad_enabled _backward_hooks= requires_grad=
        """,
        Effect.QUERY,
    ),
    Declaration(
        """
        T mT H mH real imag view view_as unflatten transpose permute t squeeze unsqueeze expand expand_as narrow chunk
        split unbind detach requires_grad_
        """,
        Effect.VIEW,
    ),
    Declaration("__getitem__", Effect.VIEW, smooth=True, work=1),  # by tensors it copies
    Declaration("__setitem__", smooth=True, work=1),
    Declaration("Tensor.backward autograd.backward autograd.grad", Effect.BACKWARD),
    # Methods that are not named after an ATen op, and whose results only a budget rebuilds.
    Declaration(
        """
        int long short bool byte char __invert__ Tensor.__eq__ Tensor.__ne__ Tensor.__lt__ Tensor.__le__ Tensor.__gt__
        Tensor.__ge__ __and__ __or__ __xor__ __lshift__ __rshift__
        """
    ),
    Declaration("cpu cuda new new_tensor __iter__ __contains__", pure=False),
    Declaration(
        "empty_like zeros_like ones_like full_like new_empty new_zeros new_ones new_full", saves=False, smooth=True,
        reads_no_values=True,
    ),
    Declaration(
        "to type type_as float double half bfloat16 contiguous clone",
        saves=False, smooth=True, repeats=True, copies=True, moves=True, formula=_copy,
    ),
    # torch has no tag for ops that only move elements.
    Declaration(
        """
        reshape reshape_as flatten ravel cat concat concatenate stack hstack vstack dstack column_stack flip fliplr
        flipud rot90 roll repeat tile tril triu pixel_shuffle pixel_unshuffle channel_shuffle __reversed__ __pos__
        """,
        saves=False, smooth=True, repeats=True, moves=True,
    ),
    Declaration("repeat_interleave index_select gather take_along_dim", smooth=True, repeats=True),
]  # fmt: skip
