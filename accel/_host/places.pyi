import torch
from torch import Tensor

class Place:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    nbytes: int
    dtype: torch.dtype
    device: torch.device
    def __init__(self, tensor: Tensor, offset: int | None = None) -> None: ...
    def matches(self, other: Place) -> bool: ...
    def empty(self) -> Tensor: ...
    def within(self, alias: Tensor) -> Tensor: ...
