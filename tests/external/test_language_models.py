"""Small Hugging Face language models with large vocabularies, converted, against plain torch."""

import copy
import itertools
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as TF
from torch.testing import assert_close

import accel
from accel._convert.logits.tensor import DeferredLogits

from ..convert.budget_support import HEAVY
from ..convert.support import shaken
from ..support import kernels_run

BATCH, LENGTH, WIDTH, VOCABULARY = 3, 43, 16, 8209
LOGITS = BATCH * LENGTH * VOCABULARY
TORCHS_LOSS = "aten::_log_softmax_backward_data"

# The usual initial weights are so small that every softmax is flat, and that no logit comes near a soft cap.
SPREAD = 0.3
DECODER = {
    "hidden_size": WIDTH, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2,
    "num_key_value_heads": 2, "initializer_range": SPREAD, "tie_word_embeddings": False,
}  # fmt: skip
TIED = DECODER | {"tie_word_embeddings": True}
MODELS = {
    "llama": ("LlamaForCausalLM", DECODER),
    "tied_gpt2": ("GPT2LMHeadModel", {"n_embd": WIDTH, "n_layer": 2, "n_head": 2, "initializer_range": SPREAD}),
    "phi_with_a_bias": ("PhiForCausalLM", DECODER),
    "scaled_cohere": ("CohereForCausalLM", TIED | {"logit_scale": 0.7}),
    "scaled_granite": ("GraniteForCausalLM", DECODER | {"logits_scaling": 1.5}),
    "capped_gemma2": ("Gemma2ForCausalLM", TIED | {"head_dim": 8, "final_logit_softcapping": 2.0}),
    "bert": ("BertForMaskedLM", TIED),
    "t5": ("T5ForConditionalGeneration", {"d_model": WIDTH, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}),
    "bart": (
        "BartForConditionalGeneration",
        {
            "d_model": WIDTH, "encoder_layers": 1, "decoder_layers": 2, "encoder_attention_heads": 2,
            "decoder_attention_heads": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "init_std": SPREAD,
        },
    ),
}  # fmt: skip
SLOW = ["phi_with_a_bias", "scaled_granite", "bart"]  # others here have a bias, a scale, or an encoder

either_way = pytest.mark.parametrize("defer_logits", [False, True], ids=["fused", "deferred"])


def quick_and_slow(quick, slow):
    return [*quick, *(pytest.param(name, marks=pytest.mark.slow) for name in slow)]


def language_model(name, **changes):
    import transformers as hf

    kind, settings = MODELS[name]
    kind = getattr(hf, kind)
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    return shaken(kind(kind.config_class(vocab_size=VOCABULARY, use_cache=False, **tokens, **settings | changes)))


def random_batch(length=LENGTH):
    """Its rows have prompts of different lengths, which do not count in the loss."""
    tokens = torch.randint(3, VOCABULARY, (BATCH, length))
    is_prompt = torch.arange(length) < torch.randint(1, length // 4, (BATCH, 1))
    return {"input_ids": tokens, "labels": tokens.masked_fill(is_prompt, -100)}


def loss_inside(model, batch):
    output = model(**batch)
    return output.loss, output.logits


def loss_over_a_larger_batch(model, batch):
    return loss_inside(model, batch | {"num_items_in_batch": torch.tensor(200)})


def loss_under_autocast(model, batch):
    with torch.autocast("cpu", torch.bfloat16):
        return loss_inside(model, batch)


def shifted_loss_outside(model, batch):
    logits = model(batch["input_ids"]).logits
    shifted = logits[:, :-1].contiguous().view(-1, VOCABULARY)
    return TF.cross_entropy(shifted, batch["labels"][:, 1:].flatten()), logits


def weighted_loss_outside(model, batch):
    logits = model(batch["input_ids"]).logits
    losses = TF.cross_entropy(logits[:, :-1].transpose(1, 2), batch["labels"][:, 1:], reduction="none")
    return (losses * torch.rand_like(losses)).mean(), logits


def preference_loss_outside(model, batch):
    logits = model(batch["input_ids"]).logits
    scores = logits[:, :-1].log_softmax(-1).gather(2, batch["input_ids"][:, 1:, None]).mean((1, 2))
    return -TF.logsigmoid(scores[:-1] - scores[1:]).mean(), logits


def z_loss_outside(model, batch):
    loss, logits = loss_inside(model, batch)
    return loss + 0.01 * logits.logsumexp(-1).square().mean(), logits


class StepOutcome(NamedTuple):
    values: dict[str, torch.Tensor]  # the loss, and each gradient that exists
    is_deferred: bool
    ops: list[str]
    largest_bytes: int  # of one allocation
    peak_bytes: int


def one_step(model, loss_of, batch):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        loss, logits = loss_of(model, batch)
        is_deferred = isinstance(logits, DeferredLogits)
        del logits
        loss.backward()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    changes = [event.nbytes() for event in events if event.name() == "[memory]"]
    values = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}
    values["loss"] = loss.detach()
    ops = [event.name() for event in events]
    return StepOutcome(values, is_deferred, ops, max(changes), max(itertools.accumulate(changes)))


def two_steps(model, loss_of=loss_inside, length=LENGTH):
    optimizer, steps = torch.optim.SGD(model.parameters(), lr=0.1), []
    for seed in range(2):
        torch.manual_seed(seed)
        steps.append(one_step(model, loss_of, random_batch(length)))
        optimizer.step()
        optimizer.zero_grad()
    return steps


def converted_steps(model, loss_of, **options):
    """Those of a converted copy and of a plain one, once it is shown that the loss was fused or the logits deferred."""
    plain_steps = two_steps(copy.deepcopy(model), loss_of)
    with kernels_run():
        steps = two_steps(accel.convert(copy.deepcopy(model), **options), loss_of)
    for step, plain in zip(steps, plain_steps, strict=True):
        assert step.values.keys() == plain.values.keys()
        assert step.is_deferred == options["defer_logits"]
        assert step.peak_bytes <= plain.peak_bytes
        if options["defer_logits"]:
            assert step.largest_bytes < LOGITS  # half of what they take in a half type
            assert step.peak_bytes < plain.peak_bytes / 2
        else:
            assert TORCHS_LOSS in plain.ops and TORCHS_LOSS not in step.ops
    return steps, plain_steps


def assert_same_to_rounding(found, expected, name):
    """Against float64, torch's own gradients in these models are off by up to 2.5e-5 of their largest element.

    Some, as that of the keys' bias, are zero but for rounding.
    """
    assert_close({name: found}, {name: expected}, rtol=0, atol=2.5e-5 * float(abs(expected).max()) + 1e-7)


def assert_follows(model, loss_of=loss_inside, **options):
    steps, plain_steps = converted_steps(model, loss_of, **options)
    for step, plain in zip(steps, plain_steps, strict=True):
        assert_close(step.values["loss"], plain.values["loss"])
        for name, expected in plain.values.items():
            assert_same_to_rounding(step.values[name], expected, name)
    return steps


def assert_rounds_like_torch(model, loss_of, **options):
    """Against float32, no value has more than twice the error of plain torch's."""
    exact_steps = two_steps(copy.deepcopy(model).float())
    for step, plain, exact in zip(*converted_steps(model, loss_of, **options), exact_steps, strict=True):
        for name, value in exact.values.items():
            found, expected = step.values[name], plain.values[name]
            assert found.dtype == expected.dtype
            assert (found - value).norm() <= 2 * (expected - value).norm(), name


@either_way
@pytest.mark.parametrize("name", quick_and_slow([name for name in MODELS if name not in SLOW], SLOW))
def test_a_model_follows_torch(name, defer_logits):
    assert_follows(language_model(name), defer_logits=defer_logits)


@either_way
def test_the_loss_may_be_divided_by_the_tokens_of_a_larger_batch(defer_logits):
    assert_follows(language_model("llama"), loss_over_a_larger_batch, defer_logits=defer_logits)


@pytest.mark.parametrize("name", quick_and_slow(["capped_gemma2"], ["tied_gpt2"]))
@pytest.mark.parametrize(
    "loss_of", [shifted_loss_outside, weighted_loss_outside, preference_loss_outside, z_loss_outside]
)
def test_logits_stay_deferred_outside_the_model(name, loss_of):
    assert_follows(language_model(name), loss_of, defer_logits=True)


@either_way
@pytest.mark.parametrize("name", quick_and_slow(["llama"], ["bert", "t5"]))
def test_under_a_budget(name, defer_logits):
    # Its layers must hold enough to be worth a replay.
    model = language_model(name, **{"d_ff" if name == "t5" else "intermediate_size": 768})
    steps = assert_follows(model, budget=0, defer_logits=defer_logits)
    for step, unlimited in zip(steps, two_steps(accel.convert(model, defer_logits=defer_logits)), strict=True):
        assert sum(op in HEAVY for op in step.ops) > sum(op in HEAVY for op in unlimited.ops), "nothing was replayed"
        assert step.peak_bytes <= unlimited.peak_bytes


@either_way
def test_the_tightest_budget_stays_at_the_floor_of_a_peak_that_is_mostly_logits(defer_logits):
    model = language_model("llama")
    with kernels_run():
        tightest, unlimited = (
            two_steps(accel.convert(copy.deepcopy(model), budget=budget, defer_logits=defer_logits), length=128)
            for budget in (0, None)
        )
    for step, other in zip(tightest, unlimited, strict=True):
        assert step.is_deferred == defer_logits and TORCHS_LOSS not in step.ops
        assert step.peak_bytes <= 1.05 * other.peak_bytes  # what a budget below its floor may spend to hold less


@either_way
@pytest.mark.parametrize("reentrant", [False, True], ids=["non_reentrant", "reentrant"])
@pytest.mark.parametrize("name", quick_and_slow(["tied_gpt2"], ["bart"]))
def test_with_the_models_own_checkpointing(name, reentrant, defer_logits):
    model = language_model(name)
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    steps = assert_follows(model, defer_logits=defer_logits)
    assert all(("CheckpointFunctionBackward" in step.ops) == reentrant for step in steps)


def test_a_budget_warns_of_the_models_own_checkpointing_and_still_defers():
    model = language_model("llama")
    model.activation_checkpointing_enable({"use_reentrant": False})
    with pytest.warns(UserWarning, match="The budget replaces checkpointing"):
        assert_follows(model, budget=0, defer_logits=True)


@either_way
@pytest.mark.parametrize("trained", quick_and_slow(["only_the_heads_adapter", "everything"], ["all_adapters"]))
def test_with_an_adapter_on_the_head(trained, defer_logits):
    import peft

    layers = ["lm_head"] if trained == "only_the_heads_adapter" else ["lm_head", "q_proj", "v_proj"]
    # By default an adapter starts at zero, and so does half of its gradient.
    settings = peft.LoraConfig(r=4, lora_dropout=0.1, target_modules=layers, init_lora_weights=False)
    model = peft.get_peft_model(language_model("llama"), settings)
    if trained == "everything":
        model.requires_grad_()
    steps = assert_follows(model, defer_logits=defer_logits)
    assert sum("lm_head" in name for name in steps[0].values) == (3 if trained == "everything" else 2)


@either_way
@pytest.mark.parametrize("name", quick_and_slow(["llama"], ["capped_gemma2", "bert"]))
def test_under_autocast(name, defer_logits):
    assert_rounds_like_torch(language_model(name), loss_under_autocast, defer_logits=defer_logits)


@either_way
@pytest.mark.parametrize("name", quick_and_slow(["capped_gemma2"], ["llama", "bart"]))
def test_in_bfloat16(name, defer_logits):
    assert_rounds_like_torch(language_model(name).bfloat16(), loss_inside, defer_logits=defer_logits)
