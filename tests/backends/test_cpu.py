"""The CPU back end among threads, processes and older processors."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import accel

from ..support import run_python

F = accel.nn.functional
CHECK_RELU = """
import sys, torch, accel
for dtype in (torch.float32, torch.bfloat16):
    x = torch.randn(100_000, dtype=dtype, requires_grad=True)
    y = accel.nn.functional.relu(x)
    assert "Masked" in y.grad_fn.name() and torch.equal(y, x.relu())
print("numba" in sys.modules)
"""


def test_four_threads_at_once():
    def work(slope):
        x = torch.randn(200_000, dtype=torch.float16, requires_grad=True)
        pairs = [(F.leaky_relu(x, slope), torch.nn.functional.leaky_relu(x, slope)) for _ in range(10)]
        return all(torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in pair)) for pair in pairs)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, [0.1, 0.2, 0.3, 0.4]))


@pytest.mark.slow
def test_forked_workers_compile_and_run_and_the_thread_count_stays(tmp_path):
    run_python(
        """
        import torch, accel
        F = accel.nn.functional
        torch.set_num_threads(3)
        F.dropout(torch.ones(1 << 20))

        def augment(batch):
            ones = torch.ones(1 << 20, dtype=torch.float64)
            torch.set_num_threads(2)  # with which torch's own ops would hang here
            dropped = F.dropout(ones)
            torch.set_num_threads(1)
            return dropped.mean()

        options = {"num_workers": 2, "multiprocessing_context": "fork"}
        loader = torch.utils.data.DataLoader(range(4), collate_fn=augment, **options)
        assert all(abs(mean - 1) < 0.01 for mean in loader) and torch.get_num_threads() == 3
        """,
        ACCEL_CACHE_DIR=str(tmp_path),
    )


@pytest.mark.parametrize(
    "cpu",
    [
        {"NUMBA_CPU_NAME": "generic"},
        pytest.param({"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+f16c,+fma"}, marks=pytest.mark.slow),
    ],
)
def test_processors_without_avx512(cpu):
    if "haswell" in cpu.values() and torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("this processor cannot run Haswell's code")
    run_python(
        """
        import torch, accel
        from torch.testing import assert_close
        from accel._runtime import broadcast, gate
        from accel._rules.arithmetic import copy
        from tests.cases import CASES, inputs_of
        from tests.ops.test_table import assert_like_torch

        assert gate.is_open(gate.CPU)
        for half in (torch.float16, torch.bfloat16):
            every = torch.arange(-2**15, 2**15).short().view(half)
            broadcast.run(copy, [wide := torch.empty(2**16)], every)
            assert_close(wide, every.float(), rtol=0, atol=0, equal_nan=True)
            any_bits = torch.randint(-2**31, 2**31, (9999,)).int().view(torch.float32)
            near = torch.cat([wide, (wide[1:] + wide[:-1]) / 2, wide * 1.0003, any_bits])
            broadcast.run(copy, [narrow := torch.empty(len(near), dtype=half)], near)
            assert_close(narrow, near.to(half), rtol=0, atol=0, equal_nan=True)
        for case in CASES:
            if case.name in ("relu", "masked_fill", "max_pool2d", "softmax"):
                assert_like_torch(case, inputs_of(case, torch.float16))
        assert abs(accel.nn.functional.dropout(torch.ones(99_999)).mean() - 1) < 0.02
        """,
        **cpu,
    )


def test_import_loads_no_compiler_and_exposes_every_submodule():
    run_python(
        """
        import sys, accel
        assert accel.nn.functional and accel.optim and accel.comm and accel.distributed
        heavy = {"numba", "torch._dynamo", "llvmlite.binding", "accel.cuda._backend", "matplotlib"}
        assert not heavy & set(sys.modules)
        """
    )


@pytest.mark.slow
def test_the_cache_serves_racing_processes_and_heals(tmp_path):
    def compiled(_=None):
        return run_python(CHECK_RELU, ACCEL_CACHE_DIR=str(tmp_path)).stdout.strip() == "True"

    with ThreadPoolExecutor(3) as pool:
        assert any(list(pool.map(compiled, range(3))))
    assert not compiled()
    first, second = tmp_path.iterdir()
    second.write_bytes(first.read_bytes())  # whole, but another kernel
    first.write_bytes(first.read_bytes()[:-9])
    assert compiled()
    assert not compiled()


def test_nowhere_to_write(tmp_path):
    (tmp_path / "home").write_text("a file, so that not even root can make a folder in it")
    run_python(CHECK_RELU, ACCEL_CACHE_DIR="", XDG_CACHE_HOME="", HOME=str(tmp_path / "home"))


@pytest.mark.slow
def test_past_two_to_the_31_elements():
    count = 2**31 + 77
    x = torch.ones(count, dtype=torch.bfloat16)
    x[-2] = -1
    (grad,) = torch.autograd.grad(y := F.relu(x.requires_grad_()), x, x.detach())
    assert y[-3:].tolist() == grad[-3:].tolist() == [1, 0, 1]
    del y
    x.grad = grad
    accel.optim.FusedSGD([x], lr=0.5).step()
    assert x[-3:].tolist() == [0.5, -1, 0.5] and x[0] == 0.5
    dropped = F.dropout(grad, inplace=True)
    assert not torch.equal(dropped[:77], dropped[2**31 :]) and set(dropped[-77:].tolist()) == {0, 2}
