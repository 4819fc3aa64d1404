"""torch's global switches that pick a kernel. A model may set them around one call, and its replay needs the same."""

import contextlib
from collections.abc import Iterator

from ... import _torch


class Settings:
    def __init__(self, *switches: _torch.Switch) -> None:
        self._switches = switches
        self.getters = [switch.get for switch in switches]

    @contextlib.contextmanager
    def applied(self, values: list[object]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for switch, wanted in zip(self._switches, values, strict=True):
                if (current := switch.get()) != wanted:
                    stack.callback(switch.set, current)
                    switch.set(wanted)
            yield


OF_PRODUCTS = Settings(*_torch.PRODUCT_SWITCHES)
OF_CONVOLUTIONS = Settings(*_torch.CONVOLUTION_SWITCHES)
OF_ATTENTION = Settings(*_torch.PRODUCT_SWITCHES, *_torch.ATTENTION_SWITCHES)
ALL = Settings(
    _torch.DEFAULT_DTYPE,
    *dict.fromkeys((*_torch.PRODUCT_SWITCHES, *_torch.CONVOLUTION_SWITCHES, *_torch.ATTENTION_SWITCHES)),
)
