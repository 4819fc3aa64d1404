"""Logits that another stream reads, as when they are offloaded. Without a GPU the streams are mocks."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as TF

import accel
from accel import _torch
from accel._runtime import streams

from ..convert.support import Lambda

TARGET = torch.arange(64)


def logits_from(weight):
    return weight * 2


@pytest.mark.parametrize("is_recorded", [False, True])
def test_the_gradient_does_not_take_the_memory_of_recorded_logits(is_recorded):
    logits, gradients = logits_from(torch.randn(64, 1000, requires_grad=True)), []
    logits.register_hook(lambda grad: gradients.append(grad.data_ptr()))
    loss, address, torchs = accel.nn.functional.cross_entropy(logits, TARGET), logits.data_ptr(), mock.Mock()
    if is_recorded:
        streams.noting(lambda tensor, stream: torchs(stream))(logits, "side")
        torchs.assert_called_once_with("side")
    del logits
    loss.backward()
    assert (gradients == [address]) != is_recorded


def test_logits_that_share_their_memory_with_the_loss_get_their_own_first(monkeypatch):
    model = accel.convert(Lambda(lambda m, w: (TF.cross_entropy(logits := logits_from(w), TARGET), logits)))
    (_, logits), calls = model(torch.randn(64, 1000, requires_grad=True)), mock.Mock()
    monkeypatch.setattr(torch.cuda, "default_stream", lambda _: calls.home)
    assert _torch.is_copy_on_write(logits)
    streams.noting(lambda tensor, _: calls.record(_torch.is_copy_on_write(tensor)))(logits, calls.side)
    expected = mock.call.home.wait_stream(calls.side), mock.call.side.wait_stream(calls.home), mock.call.record(False)
    assert calls.mock_calls == list(expected)


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="this torch has no streams")
def test_torchs_method_notes_them():
    tensor = torch.ones(3, device="cuda" if torch.cuda.is_available() else "cpu")
    if tensor.is_cuda:
        tensor.record_stream(torch.cuda.Stream())
    else:
        with pytest.raises((RuntimeError, NotImplementedError)):
            tensor.record_stream(torch.Stream(device="cpu"))
    assert streams.is_recorded(tensor)
