import torch
from torch import Tensor

FEWEST_ELEMENTS: int

def set_fewest_bytes(on_gpu: bool, nbytes: int) -> None: ...
def is_weight(tensor: Tensor) -> bool: ...
def tensors_in(value: object) -> list[Tensor]: ...

class TensorMeta:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    nbytes: int
    dtype: torch.dtype
    device: torch.device
    def describes(self, tensor: object) -> bool: ...
    def empty(self) -> Tensor: ...
