"""Every kernel that ResNet-50 and Llama launch on CUDA, as it is compiled for four generations of GPU.

The models are narrow, which changes no kernel: sizes are arguments.
"""

import copy
import re

import pytest
import torch
from torch import nn

import accel
from accel._core import fusion
from accel._host.launch import backends
from accel._runtime import gate

from .. import as_cuda
from ..convert.support import Lambda, assert_follows, shaken
from ..emulator import assembly
from ..support import cuda_specs, with_slow

pytestmark = [pytest.mark.emulator, pytest.mark.as_cuda]
LAYOUTS = {"contiguous": torch.contiguous_format, "channels_last": torch.channels_last}
_checked = set()


@pytest.fixture
def specs(monkeypatch):
    monkeypatch.setattr(fusion, "_COMPILING_BYTES", 0)  # so that no chain runs step by step
    with as_cuda.pretending(), cuda_specs(torch.device("cpu")) as found:
        yield found


def chains_among(specs):
    return {spec for spec in specs if spec.kernel.body.__name__ in ("flattened", "strided")}


def check(specs):
    """The emulator has assembled each for every generation. For the newest, NVVM has another compiler too."""
    from accel.cuda import _compiler

    for spec in specs - _checked:
        ptx = _compiler.compile_ptx(spec, assembly.BLACKWELL)
        assembly.check(spec, ptx, assembly.BLACKWELL)
        if spec in chains_among(specs):
            assert not re.search(r"\b(div|rem)\.[su]", ptx), f"an integer division in {spec}"
            assert set(re.findall(r"(ld|st)\.global\.(?:v4\..32|v2\..64)", ptx)) == {"ld", "st"}, spec
        _checked.add(spec)


def train(model, batch, autocast):
    """Without a budget, and with two; a budget's second step has a plan of its own."""
    for budget, steps in ((None, 1), (0.25, 2), (0, 2)):
        converted = accel.convert(copy.deepcopy(model), budget=budget, defer_logits=not batch.is_floating_point())
        optimizer = accel.optim.FusedAdamW(converted.parameters())
        for _ in range(steps):
            with torch.autocast("cpu", enabled=autocast):
                loss = converted(batch, labels=None if batch.is_floating_point() else batch)[0].float().square().mean()
            loss.backward()
        optimizer.step()
        assert all(each.isfinite().all() for each in converted.parameters())


@pytest.mark.slow
@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "autocast"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_resnet_50(specs, layout, autocast):
    import transformers

    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[32, 64, 256, 512])
    model = transformers.ResNetForImageClassification(config).to(memory_format=LAYOUTS[layout])
    train(model, torch.randn(2, 3, 112, 112).contiguous(memory_format=LAYOUTS[layout]), autocast)
    assert len(chains_among(specs)) >= 4
    check(specs)


@pytest.mark.parametrize("precision", with_slow(["float32", "autocast", "bfloat16"], "float32", "bfloat16"))
def test_llama(specs, precision):
    import transformers

    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=3, vocab_size=8192, use_cache=False, **sizes)
    model = transformers.LlamaForCausalLM(config).to(torch.bfloat16 if precision == "bfloat16" else torch.float32)
    train(model, torch.randint(8192, (2, 32)), precision == "autocast")
    assert len(chains_among(specs)) >= 4 and "summarise" in {spec.kernel.body.__name__ for spec in specs}
    check(specs)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_six_batch_norms_in_one_sum_are_cut_into_shorter_chains(specs, dtype):
    def forward(m, x):
        total = m.norms[0](x)
        for norm in m.norms[1:]:
            total = total + norm(x)
        return m.last(total)

    norms = nn.ModuleList(nn.BatchNorm2d(16, dtype=torch.promote_types(dtype, torch.float32)) for _ in range(6))
    model = shaken(Lambda(forward, norms=norms, last=nn.Conv2d(16, 16, 1, dtype=dtype)))
    x = torch.randn(4, 16, 12, 12, dtype=dtype).contiguous(memory_format=torch.channels_last)
    assert_follows(model, x, most=0.2, **({} if dtype == torch.float64 else {"rtol": 2**-6, "atol": 2**-9}))
    tensors = [sum(isinstance(each, torch.dtype) for each in spec.types) - 1 for spec in chains_among(specs)]
    assert 6 <= max(tensors) <= backends[gate.CPU].most_fused_tensors
    check(specs)
