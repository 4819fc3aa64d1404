"""Seeds for the counter-based generator, drawn from torch's generator of the device."""

import threading

import torch

_lock = threading.Lock()
_OWN_KEYS = 0x5851F42D4C957F2D  # torch's CUDA kernels use Philox too: this keeps our numbers apart from theirs
_POSITIVE = 2**63 - 1


def draw(device: torch.device) -> tuple[int, int]:
    """A key and a stream. Neither way waits for the device."""
    if device.type == "cpu":
        return int(torch.empty((), dtype=torch.int64, device=device).random_()), 0
    return advance(torch.cuda.default_generators[device.index], device)


def advance(generator: torch.Generator, device: torch.device) -> tuple[int, int]:
    """A draw moves the device's generator on. `set_offset` would have a cuDNN LSTM rebuild its dropout state."""
    with _lock:
        offset = generator.get_offset()
        torch.empty((), dtype=torch.int32, device=device).random_()
    return (generator.initial_seed() ^ _OWN_KEYS) & _POSITIVE, offset & _POSITIVE
