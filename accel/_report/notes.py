"""What a reader must know to trust the figures of a measurement."""

import collections
from collections.abc import Iterator

from .._convert.sizes import readable
from .._runtime import devices, gate
from .measurement import OVERSHOOT, Measurement
from .whole_step import WholeStep
from .workload import Workload


def why_nothing_is_saved(found: Measurement) -> Iterator[str]:
    if found.is_compiled:
        yield (
            "The model is compiled, in whole or in part, and convert saves nothing in compiled code, except that a "
            "budget replays compiled parts whole. The figures are the real ones. For those of each part, pass it "
            "uncompiled."
        )
    for device in sorted(found.profile.devices, key=str):
        if device.type == "meta":
            yield "The model is on the meta device, where convert does nothing. To see its saving, use a real device."
        elif (name := devices.foreign_name(device)) is not None:
            yield f"convert saves nothing on {name} without a budget."
        elif device.type == "cuda" and device.index in gate.refusals:
            yield f"convert saves nothing on {device} without a budget. {gate.refusals[device.index]}"
    places = collections.defaultdict(list)
    for module, reason in found.profile.bypasses.items():
        places[reason].append(module or "(model)")
    for reason, (first, *others) in places.items():
        yield f"convert is off in {first}{f' and {len(others)} more' * bool(others)}: {reason}."


def about_the_weights(workload: Workload, found: Measurement, whole: WholeStep) -> Iterator[str]:
    sizes = {key: weight.numel() * weight.itemsize for key, weight in workload.parameters.items()}
    gradients = {key: size for key, size in sizes.items() if workload.parameters[key].requires_grad}
    if sizes:
        yield (
            f"The whole step adds the weights ({readable(whole.weights)}), their gradients "
            f"({readable(whole.gradients)}) as backward makes them, the optimizer's state "
            f"({readable(whole.optimizer.state)}, {whole.optimizer.whose}) and the inputs ({readable(whole.inputs)})."
        )
    if gradients and found.peak and gradients[key := max(gradients, key=gradients.__getitem__)] > found.peak / 4:
        yield (
            f"The peak does count a gradient while backward makes it, twice if its weight is tied, and no budget "
            f"lowers that. The largest is that of {workload.names[key]}, {readable(gradients[key])}."
        )


def about_the_peak(found: Measurement) -> Iterator[str]:
    profile = found.profile
    if not profile.needs_gradient:
        yield "Nothing needs a gradient, so there is no backward and no peak."
    if found.is_estimate:
        yield (
            "The peaks leave out what ops allocate inside, and compiled code ran uncompiled: torch's allocator cannot "
            "be followed on this device, or while a profiler runs."
        )
    if found.peak is not None and found.first_peak is not None and found.first_peak > OVERSHOOT * found.peak:
        yield f"A first step peaks at {readable(found.first_peak)}."
    if profile.retains_graph:
        yield (
            "The step seems to reach a graph from before it, as through a hidden state that is not detached. To leave "
            "that whole, backward freed nothing, so the peaks are too high."
        )
    if profile.returns_logits:
        yield "The output looks like logits, and their loss is not counted. Pass loss=, or give the model its labels."
