"""Hugging Face models that step in backward, against the same models with an ordinary step."""

import copy

import pytest
import torch
from torch.testing import assert_close

import accel
from accel.optim import FusedAdamW

from ..optim.support import stepped_early
from .test_language_models import MODELS, language_model, quick_and_slow, random_batch

QUICK = ["tied_gpt2", "t5"]


def checkpointed(model, use_reentrant):
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": use_reentrant})
    return model


WAYS = {
    "reentrant": lambda model: checkpointed(model, True),
    "non_reentrant": lambda model: accel.convert(checkpointed(model, False), defer_logits=True),
    "budget": lambda model: accel.convert(model, budget=0, defer_logits=True),
}


@pytest.mark.filterwarnings("error:step_in_backward", "ignore:.*gradient_checkpointing_enable")
@pytest.mark.parametrize("autocast", quick_and_slow([False], [True]))
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", quick_and_slow(QUICK, sorted(set(MODELS) - set(QUICK))))
def test_the_weights_are_the_same(name, way, autocast):
    models = [WAYS[way](copy.deepcopy(model)).train() for model in [language_model(name)] * 2]
    optimizers = [FusedAdamW(model.parameters(), lr=0.01) for model in models]

    def loss_of(model, batch, seed):
        torch.manual_seed(seed)
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            return model(**batch).loss

    for step in range(2):
        batch = random_batch()
        loss_of(models[0], batch, step).backward()
        optimizers[0].step()
        optimizers[0].zero_grad()
        with stepped_early(optimizers[1]) as stepped, optimizers[1].step_in_backward():
            loss_of(models[1], batch, step).backward()
        assert sum(param.numel() for param in stepped) > 0.9 * models[1].num_parameters()
    assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)
