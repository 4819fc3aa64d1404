"""Optimizers."""

from ._adam import FusedAdam, FusedAdamW
from ._sgd import FusedSGD, fused_sgd_

__all__ = ["FusedAdam", "FusedAdamW", "FusedSGD", "fused_sgd_"]

FusedAdam.__module__ = FusedAdamW.__module__ = FusedSGD.__module__ = __name__  # what pickles name
