"""What a budget says when it is not met."""

from typing import NamedTuple

from .defaults import TURN_IT_OFF
from .places import Place
from .sizes import readable

_COMPILE_BY_BLOCK = (
    "Compile the model's blocks one by one, as in `for block in model.layers: block.compile()`, or else set "
    "torch._functorch.config.activation_memory_budget before compiling"
)
OVERRULED = (
    "accel's budget does not reach inside checkpointing or other saved-tensor hooks. The budget replaces "
    f"checkpointing: turn that off. {TURN_IT_OFF}"
)
COMPILED_WHOLE = f"accel's budget does nothing in a model that is compiled whole. {_COMPILE_BY_BLOCK}"


class Guess(NamedTuple):
    """Of what a call takes while it runs, where the limit is met if that is less."""

    nbytes: int
    place: Place


class Miss(NamedTuple):
    """A step whose limit is below its floor."""

    is_peak: bool  # else the limit on what is held after forward
    reached: int  # bytes
    share: float  # of torch's
    place: Place  # that holds the most
    builds_a_graph: bool = False  # its backward does
    guess: Guess | None = None  # a part of what is reached

    def message(self, budget: str) -> str:
        if self.builds_a_graph:
            return (
                f"accel cannot meet a budget of {budget} where backward runs with create_graph=True: the new graph "
                f"saves again all that is rebuilt for it. So the step takes as much as plain torch's, which is over "
                f"{readable(self.reached)}, and only a smaller batch helps. The most is held by {self.place.describe()}"
            )
        advice = f". {_COMPILE_BY_BLOCK}" if self.is_compiled_whole() else ""
        holder = f"The most is held by {self.place.describe()}{advice}"
        if self.guess is not None:
            return (
                f"accel may not meet a budget of {budget}: the floor for this model and batch is at most about "
                f"{readable(self.reached)}, or {min(1, self.share):.2f} of plain torch's peak. Of that, "
                f"{readable(self.guess.nbytes)} are a guess at the temporaries of {self.guess.place.describe()}, and "
                f"accel.memory_report shows the real peak. {holder}"
            )
        what = "peak" if self.is_peak else "memory after forward"
        return (
            f"accel cannot meet a budget of {budget}: the floor for this model and batch is about "
            f"{readable(self.reached)}, or {min(1, self.share):.2f} of plain torch's {what}, and accel gets as close "
            f"to it as it can. {holder}"
        )

    def is_compiled_whole(self) -> bool:
        return self.place.is_compiled() and self.share > 0.9
