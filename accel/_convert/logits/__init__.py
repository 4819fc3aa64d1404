"""`defer_logits`: the result of a head is a tensor that is computed a tile at a time, for as long as that suffices.

`heads` picks the products to defer, and `product` guards the weight of one. Its result is a `tensor.DeferredLogits`.
Below autograd, that stays deferred through `elementwise` ops, `writes`, `softmaxes_and_sums` and the `pieces` that
views send back. So does its gradient. Above autograd, `reductions`, `indexing` and `losses` get `nodes` of our own,
where torch's would send back a whole gradient. For any other op they are made whole, and `notices` tells the user.
"""

# Each adds itself to the tensor's tables.
from . import elementwise, indexing, losses, pieces, reductions, softmaxes_and_sums, writes  # noqa: F401
