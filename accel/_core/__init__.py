"""The compiled core of `convert`. Other compiled modules see only a module's `.pxd`, and Python only its `.pyi`.

Each imports only from those before it. Start with graph.pyx, which states the invariants; graph.pxd explains the states
of a Value.

    module     job                                                                     knows nothing of
    trace      a forward pass as bare numbers                                          tensors
    solver     takes a trace and a price of memory, and gives a plan and its forecast  tensors
    scaling    foretells a trace's sizes from those of a step's first calls            tensors
    graph      Value, Slot and Op. It alone changes a Value's state                    budgets
    replay     makes a dropped Value again                                             why it was dropped
    nodes      gives a node its saved tensors, from one run if it may compare them     how they are rebuilt
    ledger     finds a tensor's Value, and reacts to writes                            budgets
    calls      one call, with its arguments and its declaration                        what is done with it
    accounts   writes the calls into a trace                                           plans
    policy     the interface of a policy, and `DropCheap`, the one without a budget    which op a call is
    following  `FollowPlan`, the one under a budget                                    which op a call is
    operands   makes an Op of a call, with copies of its small arguments               budgets
    signs      knows which tensors are positive, so that a pole may take their replay  budgets
    results    finds what a call has made, and gives it Values                         budgets
    describe   enters a finished call into the graph                                   budgets
    opaque     makes an opaque call, and watches it for writes and other effects       budgets
    record     receives each call from the mode, and makes it                          budgets

A budget shows in the other modules only as what the policy asks of them: an Op for every call, and Values whose replays
may be as long as the model (`is_deep`). What runs a few times a step is Python, in `_convert`. Five helpers here are
Python too: `repeat`, `fusion`, `stand_ins`, `arguments` and `effects`.

One call, from start to end
---------------------------

Take `y = linear(silu(h))` in a converted model, without a budget.

1. The outermost module's hook (`_entry.py`) has `_convert/scope.py` put the mode on torch's stack.
2. torch hands `silu(h)` to `record`. That looks up its declaration, and asks the policy how much of the call to record.
   On a first pass the answer is all of it, so it runs the call under saved-tensor hooks.
3. SiLU's node saves `h`, and the hook packs that into a Slot. `describe` links the Slot to `h`'s Value, which is now
   KEPT.
4. The declaration says that SiLU is cheap to repeat. So `operands` makes an Op, and the result's Value refers to it.
5. `linear` is recorded in the same way, and its node saves SiLU's result. `DropCheap` walks from that Value back to
   kept ones, and adds up the bytes that a rebuild would move and hold. They are within its limits, so it calls
   `graph.drop`. The Value is now DROPPED, and its Slot lets go of the tensor.
6. In backward, `linear`'s node unpacks its Slot. `linear` is declared smooth, which means that it can bear a rounding
   error. So `replay` launches SiLU's formula on `h`. For any other node, `repeat` would call torch's `silu` again.
7. The Slot dies with its node. The Value is UNUSED again, and no longer holds on to `h`.

The policy's answer in step 2 is a `Detail`: nothing, only what the call saves, or an Op too. In the next pass it
answers from its `Schedule`, which has what each call turned out to need. So a call that led to no drop is not recorded,
unless it has a route.

Under a budget the policy is `FollowPlan`, which asks for an Op even for `linear`. It has `accounts` write each call
into the trace, and calls `_convert/budget.py` when it needs a plan. It then drops what the plan says, again through
`graph.drop`. Whatever a repeated call reads is kept or repeated in turn, even a tensor that torch would not have saved.
A custom Function reaches `record` through `_convert/custom_functions.py`.

Rounding
--------

Some backwards would let a rounding error grow: that of `amax` compares saved tensors, the slopes of SELU and hardswish
jump, and that of a root is steep. So only ops that are declared smooth get a tensor from a fused kernel, and for all
others the very same calls are made again.

A product or a convolution may round in another way the second time, as under `cudnn.benchmark` or with atomics. So its
repeated result goes to no comparison, jump or pole. Indices that were read off floats could come back in another order
while later tensors were kept. So they are repeated only after calls that are not known to vary, and are compared by a
hash.
"""
