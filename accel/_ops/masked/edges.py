"""Edge cases that differ between releases of torch. They are read off the installed one, whose rule wins."""

from collections.abc import Callable

import torch
from torch import Tensor


def _slope_at_zero(function: Callable[[Tensor], Tensor]) -> float:
    """Calls the node itself: starting autograd's engine at import would stop forked children from using CUDA."""
    with torch.inference_mode(False), torch.enable_grad():
        result = function(torch.zeros((), dtype=torch.float32, device="cpu", requires_grad=True))
    slopes = result.grad_fn(torch.ones_like(result))  # type: ignore[misc, operator]
    return (slopes[0] if isinstance(slopes, tuple) else slopes).item()


# Up to torch 2.13 a clamp passes the whole gradient at a bound. In 2.14 a number passes none, and a tensor half.
CLAMP_PASSES_AT_A_NUMBER = _slope_at_zero(lambda x: x.clamp(0, 1)) == 1
CLAMP_PASSES_AT_A_TENSOR = _slope_at_zero(lambda x: x.clamp(x.detach())) == 1
# From 2.14 on, softshrink rounds `lambd` to a half type for its value as well as for its gradient.
SOFTSHRINK_ROUNDS = not torch.nn.functional.softshrink(torch.tensor(0.3, dtype=torch.bfloat16, device="cpu"), 0.3)
