"""Compiles a `KernelSpec` with Numba, into object code. Private calls into Numba for the CPU are all here."""

from typing import Any

from numba import cfunc, types
from numba.extending import intrinsic

from .._lanes.kernel import KernelSpec
from .._lanes.values import I32
from .team import CpuTeam


def compile_object(spec: KernelSpec) -> tuple[str, bytes]:
    """The name of the range function, and an object file that has it."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        slots = [builder.load(builder.gep(args[0], [I32(index)])) for index in range(spec.slot_count)]
        CpuTeam(context, builder, spec, slots, args[1]).emit()

    @intrinsic
    def do_item(typing_context, slots, item):  # type: ignore[no-untyped-def]
        return types.void(slots, item), emit

    # Not `parallel=True`: that kills forked DataLoader workers and changes torch's thread count.
    @cfunc(types.void(types.CPointer(types.int64), types.int64, types.int64), error_model="numpy")
    def do_range(slots: Any, first: int, end: int) -> None:
        for item in range(first, end):
            do_item(slots, item)

    return do_range.native_name, do_range._library._get_compiled_object()
