"""Kernel bodies. Each is written once, against a team, and compiles for the CPU and for CUDA.

Rules and bodies are plain Python that runs once, at compile time, inside a Numba intrinsic. Their values are `Lanes`,
vectors of numbers whose operators emit LLVM vector instructions, and Numba compiles the loop around them. That is how
one body serves a SIMD vector and a warp. It also lets `convert` fuse a chain of rules by calling one from another. The
price is that a value cannot steer a Python `if`: use `where`, `team.when` and `team.range`.

An elementwise op needs only a rule: `broadcast.run(rule, [result], *operands)` runs it. Anything else needs a body. A
launch covers a grid of rows and columns, cut into items, and a team does one item, a tile at a time. After `team`, a
body takes its compile-time parameters and then the launch's arguments. This kernel sums each row:

```python
import operator

import torch

from accel._lanes.kernel import kernel
from accel._lanes.team import Variable
from accel._runtime import gate


@kernel(whole_rows=True)  # an item is a row, however long
def row_sums(team, squared, sums, input):
    row, total = input + team.row * team.columns, Variable(team.full(0))
    for tile in team.tiles():  # past the end of the row, lanes read as zero
        x = tile.load(row)
        total.value += x * x if squared else x
    result = team.reduce(total.value, operator.add)
    with team.when(team.member() == 0):
        sums[team.row] = result


x, sums = torch.randn(3, 100), torch.empty(3)
assert gate.serves(x)  # before every launch; where it fails, use torch's op
row_sums(True)(3, 100, sums, x)  # the rows and columns come first
torch.testing.assert_close(sums, x.square().sum(1))
```

A kernel is compiled when it is first needed, for the dtypes of that call. A run must compile only finitely many, so
sizes belong with the arguments. The one exception is the five common pooling windows.

- On the CPU it works on 32-lane vectors, over torch's own OpenMP pool with torch's thread count. A forked child runs
  serially. Numba's own ways do not serve: `parallel=True` kills forked workers, and `cache=True` can load the wrong
  kernel after a race.
- On CUDA it goes from PTX to a cubin, and is launched through the driver on torch's current stream. A block takes a
  wide row or a patch of a channel sum. Any number of tensors takes one launch, through a table (`chunks`).
"""
