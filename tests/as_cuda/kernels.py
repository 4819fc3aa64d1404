"""The ops that torch picks on CUDA alone, with CPU kernels for them; and the edge cases of its CUDA kernels.

The choices follow torch's Dropout.cpp, Normalization.cpp, group_norm.cpp, attention.cpp and Activation*Kernel.cu.
"""

import torch
from torch._prims_common import suggest_memory_format

aten = torch.ops.aten


def dropout(input, p, train):
    is_fused = train and 0 < p < 1 and input.numel()
    return aten.native_dropout(input, p, True)[0] if is_fused else aten.dropout.default.decompose(input, p, train)


def group_norm(input, *args):
    return aten.group_norm.default.decompose(input.contiguous(), *args)


def batch_norm(input, weight, bias, mean, var, training, momentum, eps, cudnn_enabled):
    args = weight, bias, mean, var, training, momentum, eps
    if weight is None or bias is None or weight.itemsize == 2 or input.dtype == torch.bfloat16 or input.dim() < 3:
        return aten.batch_norm.default.decompose(input, *args, cudnn_enabled)
    return aten.cudnn_batch_norm(input.contiguous(memory_format=suggest_memory_format(input)), *args)[0]


def cudnn_batch_norm(input, *args):
    return *aten.native_batch_norm(input, *args), input.new_empty(0, dtype=torch.uint8)


def cudnn_batch_norm_backward(input, grad, weight, running_mean, running_var, mean, rstd, eps, reserve):
    return aten.native_batch_norm_backward(grad, input, weight, None, None, mean, rstd, True, eps, [True] * 3)


def _widened(tensor):
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _with_float_statistics(name, narrow_results, updated=()):
    """The CPU's kernel on widened tensors. With half-type weights, it would save its statistics rounded."""
    original = torch.library.get_kernel(f"aten::{name}", "CPU")

    def kernel(keys, *args):
        wide = [_widened(each) if isinstance(each, torch.Tensor) else each for each in args]
        results = list(original.call_boxed(keys, *wide))
        for at in updated:
            if args[at] is not None:
                args[at].data.copy_(wide[at])
        for at, like in enumerate(narrow_results):
            if results[at] is not None and args[like] is not None:
                results[at] = results[at].to(args[like].dtype)
        return tuple(results)

    return kernel


# For each result that is narrowed again, the argument whose dtype it has; and the arguments that are updated.
_NORMS = {
    "native_layer_norm": ((0,),), "native_layer_norm_backward": ((1, 5, 6),),
    "native_batch_norm": ((0,), (3, 4)), "native_batch_norm_backward": ((1, 2, 2),),
}  # fmt: skip


def _fused_rms_norm(input, shape, weight, eps):
    x, dims = _widened(input.contiguous()), tuple(range(-len(shape), 0))
    rstd = (x.square().mean(dims, keepdim=True) + (torch.finfo(x.dtype).eps if eps is None else eps)).rsqrt()
    return (x * rstd * (1 if weight is None else weight)).to(input.dtype), rstd


def _fused_rms_norm_backward(grad, input, shape, rstd, weight, wanted):
    normal, scaled = _widened(input) * rstd, _widened(grad) * (1 if weight is None else weight)
    to_input = (scaled - normal * (scaled * normal).mean(tuple(range(-len(shape), 0)), keepdim=True)) * rstd
    return to_input.to(input.dtype), (grad * normal).sum_to_size(shape).to(weight.dtype) if wanted[1] else None


def scaled_dot_product_attention(query, key, value, mask=None, p=0.0, is_causal=False, **options):
    """Without dropout the CPU has a fused kernel of its own, whose node is much like CUDA's."""
    if p and mask is None and not options and query.dim() == 4 and query.dtype != torch.float64:
        return aten._scaled_dot_product_efficient_attention(query, key, value, None, True, p, is_causal)[0]
    return aten.scaled_dot_product_attention.default.decompose(query, key, value, mask, p, is_causal, **options)


def _scores(query, key, is_causal):
    scores = query.float() @ key.float().mT * query.shape[-1] ** -0.5
    return scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -torch.inf) if is_causal else scores


def _noise(scores, p, seed):
    return (torch.rand(scores.shape, generator=torch.Generator().manual_seed(int(seed))) >= p) / (1 - p)


def _scaled_dot_product_efficient_attention(query, key, value, bias, with_norms, p=0.0, is_causal=False):
    scores, seed = _scores(query, key, is_causal), torch.randint(2**62, ())
    result = (scores.softmax(-1) * _noise(scores, p, seed)) @ value.float()
    heads_last = result.to(query.dtype).transpose(1, 2).contiguous().transpose(1, 2)
    return heads_last, scores.logsumexp(-1), seed, torch.zeros_like(seed)


def _scaled_dot_product_efficient_attention_backward(
    grad, query, key, value, bias, result, norms, seed, offset, p, wanted, is_causal=False
):
    weights, grad = (_scores(query, key, is_causal) - norms[..., None]).exp(), grad.float()
    noise, scale = _noise(weights, p, seed), query.shape[-1] ** -0.5
    to_scores = weights * (grad @ value.float().mT * noise - (grad * result).sum(-1, keepdim=True)) * scale
    grads = to_scores @ key.float(), to_scores.mT @ query.float(), (weights * noise).mT @ grad
    return *(each.to(query.dtype) for each in grads), None


def _rounded(number, like):
    return torch.tensor(number, dtype=like.dtype)


def threshold(input, limit, value):
    return input.masked_fill(input <= _rounded(limit, input), value)


def threshold_(input, limit, value):
    return input.copy_(threshold(input, limit, value))


def threshold_backward(grad, input, limit):
    return torch.where(input <= _rounded(limit, input), 0, grad)


def softshrink(input, lambd=0.5):
    return input - input.clamp(-_rounded(lambd, input), _rounded(lambd, input))


def softshrink_backward(grad, input, lambd):
    return torch.where(input.abs() <= _rounded(lambd, input), 0, grad)


def hardtanh_backward(grad, input, low, high):
    return torch.where((_widened(input) <= low) | (_widened(input) >= high), 0, grad)


def register(library):
    for composite in (dropout, group_norm, batch_norm, scaled_dot_product_attention):
        for key in ("AutogradCPU", "CPU"):
            library.impl(composite.__name__, composite, key)
    for kernel in (
        cudnn_batch_norm, cudnn_batch_norm_backward, _fused_rms_norm, _fused_rms_norm_backward, threshold, threshold_,
        threshold_backward, softshrink, softshrink_backward, hardtanh_backward, _scaled_dot_product_efficient_attention,
        _scaled_dot_product_efficient_attention_backward,
    ):  # fmt: skip
        library.impl(kernel.__name__, kernel, "CPU")
    for name, traits in _NORMS.items():
        library.impl(name, _with_float_statistics(name, *traits), "CPU", with_keyset=True)
    library.impl("hardshrink_backward", softshrink_backward, "CPU")
