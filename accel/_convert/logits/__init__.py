"""`defer_logits`: the result of a head is a tensor that is computed a tile at a time, for as long as that suffices.

`heads` picks the products to defer, and `product` guards the weight of one. Its result is a `tensor.DeferredLogits`.
Below autograd, that stays deferred through `elementwise` ops, `writes`, `softmaxes_and_sums` and the `pieces` that
views send back. So does its gradient. Above autograd, `reductions`, `indexing` and `losses` get `nodes` of our own,
where torch's would send back a whole gradient. For any other op they are made whole, and `notices` tells the user.

A reduction over the classes is a pass over the tiles (see `_ops/losses`), and gives an ordinary tensor. It sends back a
deferred gradient, which goes through torch's nodes and the hooks of DDP and FSDP2, until the head's node takes it tile
by tile. A layer that is wrongly taken for a head costs memory for one step, and never a gradient.
"""

# Each adds itself to the tensor's tables.
from . import elementwise, indexing, losses, pieces, reductions, softmaxes_and_sums, writes  # noqa: F401
