"""`defer_logits`: the result of a head is a tensor that is computed a tile at a time, for as long as that suffices.

`heads` picks the products to defer, and `product` makes and guards one. Its result is a `tensor.DeferredLogits`, which
stays so through the ATen ops in `rules`, and through the reductions over the classes in `losses`. So does its gradient.
"""

from . import losses as losses  # both add themselves to the tensor's tables
from . import rules as rules
