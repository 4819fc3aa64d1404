"""`memory_report` and `verify`. Both take real steps, through the real hooks.

1. `step.py` runs one step inside a `Rollback`, which afterwards undoes all that the step changed. It takes each
   gradient at its leaf's node, so none reaches `.grad`.
2. `op_profile.py` watches such a step with a dispatch mode. That names every tensor, but changes what some ops allocate
   and cannot see inside them. So `allocator.py` reads the peak off another step, which nothing watches.
3. `advice.py` says for each large saved tensor what would free it. `trials.py` tries the options, `whole_step.py` adds
   weights, gradients and optimizer state to their peaks, and `recommendations.py` chooses among them.
4. For `verify`, `rounding.py` makes plain steps round in other ways, which shows how far rounding alone moves each
   gradient. `differences.py` holds the converted model's errors against that.
"""
