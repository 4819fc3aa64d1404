"""The CUDA compiler, launcher and first-use check. The emulator inspects the cubin of each kernel that it runs."""

import re

import pytest
import torch

import accel
from accel._host.launch import backends
from accel._kernels.elementwise import flat
from accel._lanes.kernel import KernelSpec
from accel._rules import masked as rules
from accel._runtime import edge_cases, gate

from .. import emulator
from ..support import FLOATS, kernels_run

pytestmark = pytest.mark.emulator
F = accel.nn.functional


def relu_spec(dtype):
    x = torch.ones(1, dtype=dtype)
    return KernelSpec.of(flat(rules.relu.forward, outputs=2).kernel, (x, x.int(), x), cuda=True)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_wide_access_and_warp_level_packing(dtype, capfd):
    from accel.cuda import _compiler

    ptx = _compiler.compile_ptx(relu_spec(dtype), (8, 0))
    assert set(re.findall(r"(ld|st)\.global\.(?:v4\..32|v2\..64)", ptx)) == {"ld", "st"}
    assert "shfl.sync.bfly" in ptx and ".local" not in ptx
    name, cubin = _compiler.compile_image(relu_spec(dtype), (9, 0))
    assert cubin.startswith(b"\x7fELF") and b".text." + name.encode() + b"\0" in cubin
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("capability", [(7, 5), (8, 0)])
def test_bfloat16_is_rounded_only_where_needed_and_natively_where_possible(capability):
    from accel.cuda import _compiler

    x = torch.ones(1, dtype=torch.bfloat16)
    leaky = KernelSpec.of(flat(rules.leaky_relu.forward, outputs=2).kernel, (x, x.int(), x, 0.1), cuda=True)
    for spec, rounds in ((leaky, True), (relu_spec(x.dtype), False)):
        ptx = _compiler.compile_ptx(spec, capability)
        assert ("cvt.rn.bf16" in ptx, "32767" in ptx) == (
            rounds and capability >= (8, 0),
            rounds and capability < (8, 0),
        )
        assert _compiler.assemble(ptx, capability)[0].startswith(b"\x7fELF")


def test_launches_go_through_the_driver():
    with emulator.emulating():
        before = emulator.launches()
        F.relu(torch.randn(9, requires_grad=True)).sum().backward()
        assert emulator.launches() == before + 2


def test_graph_capture_gets_torchs_random_ops_and_tables():
    x = torch.ones(99, requires_grad=True)
    with emulator.emulating() as backend, pytest.MonkeyPatch.context() as patch, kernels_run(0, 0):
        patch.setattr(backend, "capturing", True)
        accel.add_n([F.dropout(x, 1), x]).sum().backward()
        accel.optim.FusedSGD([x], lr=0.5, momentum=0.9).step()
    assert x.unique().tolist() == [0.5]


class Miscompiling(emulator.EmulatedBackend):
    def load(self, kernel, arguments):
        if kernel.statics[:1] == (rules.gated,):
            kernel = flat(lambda grad, passes: grad).kernel
        return super().load(kernel, arguments)


def test_a_devices_edges_are_read_when_it_is_admitted(monkeypatch):
    with emulator.emulating():
        monkeypatch.setattr(edge_cases, "_by_device", {})
        gate.admit(gate.CPU, torch.device("cpu"), emulator.EmulatedBackend)
        with kernels_run():
            F.hardtanh(torch.ones(9, requires_grad=True))


def missing_extra():
    raise ImportError("No module named 'cuda'")


def missing_library():
    raise OSError("libnvvm.so: cannot open shared object file")


@pytest.mark.parametrize("backend", [missing_extra, missing_library])
@pytest.mark.parametrize(("version", "extra"), [("12.8", "cuda12"), ("13.0", "cuda")])
def test_the_hint_names_the_extra_for_torchs_cuda(backend, version, extra, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", version)
    with emulator.emulating(), pytest.warns(UserWarning, match=re.escape(f'pip install ".[{extra}]"')):
        gate.admit(gate.CPU, torch.device("cpu"), backend)


@pytest.mark.parametrize(
    ("backend", "cause"), [(Miscompiling, "mask kernel gave a wrong"), (missing_extra, "Install the extra")]
)
def test_a_device_that_fails_its_check_gets_torchs_ops_and_one_warning(backend, cause, recwarn):
    x = torch.tensor([-1.0, 2], requires_grad=True)
    with emulator.emulating():
        gate.admit(gate.CPU, torch.device("cpu"), backend)
        with kernels_run(0, 0):
            F.relu(F.relu(x)).sum().backward()
    assert x.grad.tolist() == [0, 1] and backends[gate.CPU].on_host
    assert [cause in str(warning.message) for warning in recwarn if "accel" in str(warning.message)] == [True]
