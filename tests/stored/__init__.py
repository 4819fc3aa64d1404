"""What users have stored keeps opening: state dicts, pickled models and optimizers, and packed bits.

Here is a file for each format, and distributed checkpoints of formats 4 and 6. None is ever rewritten.
`accel/optim/_migrations.py` has all that opens older data. A distributed checkpoint loads only if it has every key of
the optimizer's groups, so a group gains no key by default.

What each format adds:

1. A pickle of a converted model names `accel._entry.forward_hook`, and holds the key of its hooks. Such a model opens
   with no budget.
2. With a budget, each module that has the hook also has `_accel_options`: a dict with `budget_share` (a float) or
   `budget_bytes` (an int).
3. That dict may also have `defer_logits` (True). There is `accel.nn.CrossEntropyLoss`. Deferred logits pickle as an
   ordinary tensor.
4. `FusedAdam` and `FusedAdamW`, with torch's state and any `master_weight`. A pickled optimizer also has
   `unscale_in_step` and `_was_given_limit`, and if it clips, `max_grad_norm` and `grad_norm`; earlier ones open with
   none.
5. Adam's moments for a float16 parameter are float32, and older ones are widened as they load. A group has
   `master_weights` only where that is on. A pickled optimizer always has `max_grad_norm` and `grad_norm`, and no
   `_was_given_limit`.
6. A group has `state_bits` where that is given. In place of each tensor `x`, packed state has `x_codes`, of the
   parameter's shape, and `x_scales_by_rank`, in bfloat16. It has `master_correction`, in int8, in place of
   `master_weight`; always a `step`; and `dim_order`, outermost first, in which the codes form blocks.
   `accel/_rules/codes.py` defines the values, and `accel/optim/_scales.py` the shapes of the scales.
"""
