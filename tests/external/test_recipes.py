"""examples/recipes.py, against the real libraries."""

import pytest
import torch
from torch.testing import assert_close

import accel
from benchmarks import recipes, steps

pytestmark = pytest.mark.slow
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def size(tmp_path_factory):
    """A small Llama, with SmolLM2's tokenizer."""
    import transformers as hf

    folder, tokenizer = tmp_path_factory.mktemp("llama"), hf.AutoTokenizer.from_pretrained(recipes.SMOL_LM)
    config = hf.LlamaConfig(
        hidden_size=128, intermediate_size=384, num_hidden_layers=12, num_attention_heads=4, vocab_size=len(tokenizer)
    )
    torch.manual_seed(0)
    hf.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return recipes.Size(str(folder), 128, (32, 64, 64))


@pytest.mark.filterwarnings("error:.*(accel|defer_logits)")
@pytest.mark.parametrize("name", recipes.RECIPES)
def test_a_recipe_has_the_librarys_losses_at_a_lower_peak_than_its_checkpointing(name, size):
    theirs, ours = (recipes.RECIPES[name](size, CPU, with_accel) for with_accel in (False, True))
    assert len(ours.losses) == recipes.STEPS and ours.losses == pytest.approx(theirs.losses, rel=1e-5)
    assert_close(ours.adapters, theirs.adapters, rtol=0, atol=1e-4)
    assert ours.peak < theirs.peak


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "checkpoints its layers.*activation_checkpointing=False"),
        ({"budget": 0}, "does not reach inside checkpointing.*activation_checkpointing=False"),
        ({"defer_logits": True}, "defer_logits does nothing here.*lm_head"),
    ],
    ids=["convert", "budget", "defer_logits"],
)
def test_an_option_that_trls_defaults_make_useless_warns_once(size, tmp_path, options, message):
    import datasets
    import transformers as hf
    import trl

    model = accel.convert(hf.AutoModelForCausalLM.from_pretrained(size.language_model), **options)
    arguments = trl.SFTConfig(tmp_path, max_steps=3, bf16=False, use_cpu=True, report_to=[], save_strategy="no")
    dataset = datasets.Dataset.from_dict({"text": ["Python has statements and expressions. " * 4] * 8})
    with pytest.warns(UserWarning, match=message) as caught:
        trl.SFTTrainer(model, arguments, train_dataset=dataset).train()
    assert sum("accel" in str(each.message) for each in caught) == 1


def test_a_first_step_makes_the_checkpoints_that_it_dropped_in_one_sweep(monkeypatch):
    """Those of QLoRA do not each cut the graph in two, so that one by one they would run a layer five times."""
    from bitsandbytes.autograd._functions import MatMul4Bit

    sizes = {"hidden_size": 192, "intermediate_size": 512, "num_attention_heads": 3, "num_key_value_heads": 1}
    monkeypatch.setattr(steps, "smol_lm", lambda: steps.llama(num_hidden_layers=30, vocab_size=16384, **sizes))
    forward, calls = MatMul4Bit.forward, []
    monkeypatch.setattr(MatMul4Bit, "forward", staticmethod(lambda *args: (calls.append(None), forward(*args))[1]))
    model, tokens = steps.smol_lm_with_qlora().train(), torch.randint(16384, (2, 256))
    loss = accel.convert(model, budget=0.1, defer_logits=True)(input_ids=tokens, labels=tokens).loss
    in_forward = len(calls)
    loss.backward()
    assert 2 * in_forward < len(calls) <= 3.1 * in_forward
