"""`convert` and `set_replace_torch`: scope, then record, plan and replay.

`convert` puts a hook on the modules. The outermost one that is called starts a `TorchFunctionMode` (`scope`, `mode`),
which sees every call: from modules, functions and tensor methods alike. It hands each to the recorder in `_core`, whose
saved-tensor hooks last for that one call. `ops` has what is known of each op, `budget` leads to the planning, and
`logits` is `defer_logits`.

Every other way fails somewhere. Swapping modules misses functional calls, replacing `forward` breaks `DataParallel` and
export, and saved-tensor hooks around the whole pass would override the user's `save_on_cpu`.

The inner modules have the hook too. `hooks` makes their dict of pre-hooks read as empty inside a converted forward;
copies and pickles get a plain dict.

Autocast casts inside torch's op, where accel could rebuild neither the copy nor anything from it. So where either could
be rebuilt, the recorder makes that cast first. To learn which ops run in float32, accel tries each once on a tiny
tensor.

On the CPU, `convert` does three more things:

- Training-mode batch norm runs in a faster kernel, which pays for its rebuild.
- Dropout runs torch's Mersenne Twister in a vector kernel, which gives torch's mask and leaves torch's state. If
  another thread has drawn meanwhile, torch draws instead.
- RMS norm, and attention with dropout, are several plain ops inside torch's C++. accel makes the same ops from Python,
  where the mode sees them. Attention then keeps its weights once rather than three times.

The docstring of `convert` says where all calls go to torch untouched. Without a budget, accel also does not record a
call on a tensor subclass, one with `out=`, or one with no *large* tensor: of at least 4,096 elements, and on a GPU of
at least 256 KiB. Ops that torch composes in C++, such as `nn.LSTM`, then keep their own intermediates, and so does a
custom autograd Function.

Traps:

- Dynamo may be at work when torch calls back a mode, a hook or a backward. Mark a new callback `never_compile_alone`.
- Ctrl-C can arrive at the start of any Python function, an `__exit__` too. Undo lasting changes through
  `_host/interrupts.pyx`.
- For each call that `convert` sees, every Python frame and every call into torch shows in `make bench BENCH=host`.
  Between two of torch's ops the CPU's caches are cold, so code costs several times what a loop over it suggests.
- A wire trips in the middle of one of torch's ops, on any thread: replay nothing there, and let no exception out.
- torch's DLPack views ask for a writable pointer, which trips a wire and ends a copy-on-write. Those from
  `quiet_exchange`, in `_host/tripwires.pyx`, trip none.
- `_host/shortcuts.pyx` sets slots of two Python types, which Dynamo reads too. Its tests must pass on each torch.
- A `Schedule` knows a call by its signature, in `_core/calls.pyx`. If something new decides what a call saves, add it
  there.
"""
