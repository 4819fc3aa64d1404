"""Optimizers."""

from ._sgd import FusedSGD, fused_sgd_

__all__ = ["FusedSGD", "fused_sgd_"]

FusedSGD.__module__ = __name__  # what pickles name
