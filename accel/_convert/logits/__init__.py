"""`defer_logits`: the result of a head is a tensor that is computed a tile at a time, for as long as that suffices.

`heads` picks the products to defer, and `product` guards the weight of one. Its result is a `tensor.DeferredLogits`.
That stays deferred through the ops in `aten_ops`, below autograd, and through torch's `functions` that get `nodes` of
our own. So does its gradient.
"""

from . import aten_ops as aten_ops  # both add themselves to the tensor's tables
from . import functions as functions
