"""The memory report, as text, as HTML and as a plot."""

import collections
import html
from collections.abc import Mapping
from typing import Any

import torch

from .._convert.sizes import readable
from .measure import Held, held_after_forward

_MOST_ROWS = 24
_LARGEST = 5


def _by_module(plain: list[Held], slim: list[Held]) -> dict[str, list[int]]:
    """Bytes with torch and with accel, at the deepest level of the module tree that still fits a screen."""
    chosen: dict[str, list[int]] = {}
    for depth in range(1, 2 + max((held.module.count(".") for held in plain + slim), default=0)):
        rows: dict[str, list[int]] = collections.defaultdict(lambda: [0, 0])
        for column, tensors in enumerate((plain, slim)):
            for held in tensors:
                rows[".".join(held.module.split(".")[:depth]) or "(model)"][column] += held.nbytes
        if chosen and len(rows) > _MOST_ROWS:
            break
        chosen = rows
    return dict(chosen)


class MemoryReport:
    """The bytes that one forward pass allocates and keeps for backward, as `torch_bytes` and `accel_bytes`."""

    def __init__(self, plain: list[Held], slim: list[Held], asides: dict[str, str]) -> None:
        self.torch_bytes = sum(held.nbytes for held in plain)
        self.accel_bytes = sum(held.nbytes for held in slim)
        self._modules = _by_module(plain, slim)
        self._largest = sorted(slim, key=lambda held: -held.nbytes)[:_LARGEST]
        self._asides = asides

    def _rows(self) -> list[tuple[str, ...]]:
        sizes = [*self._modules.items(), ("total", [self.torch_bytes, self.accel_bytes])]
        rows = [
            (name, readable(plain), readable(slim), f"{slim / plain:.2f}" if plain else "")
            for name, (plain, slim) in sizes
        ]
        return [("module", "torch", "accel", "share"), *rows]

    def _notes(self) -> dict[str, list[str]]:
        notes = {
            "The largest tensors that stay": [
                f"{readable(held.nbytes)} {list(held.shape)} in {held.module or '(model)'}: {held.reason}"
                for held in self._largest
            ],
            "Where accel stepped aside": [f"{name or '(model)'}: {why}" for name, why in self._asides.items()],
        }
        return {title: lines for title, lines in notes.items() if lines}

    def __repr__(self) -> str:
        rows = self._rows()
        width = max(len(row[0]) for row in rows)
        lines = [f"{name:{width}}  {plain:>11}  {slim:>11}  {share:>5}" for name, plain, slim, share in rows]
        for title, notes in self._notes().items():
            lines += ["", f"{title}:", *(f"  {note}" for note in notes)]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        def tagged(tag: str, texts: Any) -> str:
            return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)

        head, *body = self._rows()
        rows = f"<tr>{tagged('th', head)}</tr>" + "".join(f"<tr>{tagged('td', row)}</tr>" for row in body)
        notes = "".join(
            f"{tagged('p', [title])}<ul>{tagged('li', lines)}</ul>" for title, lines in self._notes().items()
        )
        return f"<table>{rows}</table>{notes}"

    def plot(self) -> Any:
        """Draws torch and accel side by side for each module, and returns the matplotlib Axes."""
        try:
            from matplotlib import pyplot
        except ImportError as error:
            raise ImportError("plot() needs matplotlib: pip install matplotlib") from error
        places = range(len(self._modules))
        _, axes = pyplot.subplots(figsize=(7, 1.4 + 0.35 * len(places)), layout="constrained")
        for column, (label, colour) in enumerate((("torch", "#9aa0a6"), ("accel", "#1a73e8"))):
            widths = [sizes[column] / 2**20 for sizes in self._modules.values()]
            axes.barh([place + 0.4 * column - 0.2 for place in places], widths, 0.4, label=label, color=colour)
        axes.set_yticks(places, list(self._modules))
        axes.invert_yaxis()
        axes.set_xlabel("MiB kept for backward")
        axes.set_title(f"{readable(self.torch_bytes)} with torch, {readable(self.accel_bytes)} with accel")
        axes.legend(frameon=False)
        return axes


def memory_report(model: torch.nn.Module, args: Any = (), kwargs: Mapping[str, Any] | None = None) -> MemoryReport:
    """Runs `model(*args, **kwargs)` without accel and with it, and reports what each pass keeps for backward.

    The model may be converted or not. It is left as it was, and so are its buffers and the random state.

    >>> model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.GELU(), torch.nn.Linear(256, 64))
    >>> report = accel.memory_report(model, (torch.randn(128, 64),))
    >>> report.accel_bytes / report.torch_bytes
    0.5
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {model!r}")
    args = tuple(args) if isinstance(args, (tuple, list)) else (args,)
    plain, _ = held_after_forward(model, args, dict(kwargs or {}), slim=False)
    return MemoryReport(plain, *held_after_forward(model, args, dict(kwargs or {}), slim=True))
