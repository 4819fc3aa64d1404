import copy
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import accel
from accel._convert.logits.tensor import DeferredLogits
from accel._ops.losses import tiled

from ..support import ROOT, kernels_run, peak_bytes
from .test_language_models import BATCH, LOGITS, assert_same_to_rounding, language_model, quick_and_slow, random_batch


@pytest.mark.slow
def test_fine_tuning_distilgpt2_follows_torch(tmp_path):
    import transformers as hf

    name = "distilbert/distilgpt2"
    tokens = hf.AutoTokenizer.from_pretrained(name)((ROOT / "README.md").read_text()[:2500])["input_ids"]
    rows = [{"input_ids": row, "labels": row} for row in torch.tensor(tokens[:512]).view(8, 64)]

    def losses(prepare, optimizer):
        model = prepare(hf.AutoModelForCausalLM.from_pretrained(name))
        arguments = hf.TrainingArguments(
            tmp_path, max_steps=8, per_device_train_batch_size=4, logging_steps=1, save_steps=8, report_to=[]
        )
        optimizers = optimizer(model.parameters(), lr=0.02, momentum=0.9), None
        trainer = hf.Trainer(model, arguments, train_dataset=rows, optimizers=optimizers)
        trainer.train()
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    expected = losses(lambda model: model, torch.optim.SGD)
    with kernels_run(8 * 50):
        found = losses(accel.convert, accel.optim.FusedSGD)
    assert found == pytest.approx(expected, rel=1e-4) and found[-1] < found[0]


class Run(NamedTuple):
    losses: torch.Tensor
    evaluation_losses: torch.Tensor
    updates: dict[str, torch.Tensor]  # what training added to each weight


def random_rows(batches):
    batches = [random_batch() for _ in range(batches)]
    return [{key: value[row] for key, value in batch.items()} for batch in batches for row in range(BATCH)]


def trainer_of(model, folder, settings, **options):
    """With SGD, since Adam would hide a gradient's scale, and magnify the rounding of one that is zero."""
    import transformers as hf

    arguments = hf.TrainingArguments(
        folder, max_steps=3, per_device_train_batch_size=BATCH, per_device_eval_batch_size=BATCH, optim="sgd",
        learning_rate=0.1, logging_steps=1, save_strategy="no", report_to=[], use_cpu=True, disable_tqdm=True,
        **settings,
    )  # fmt: skip
    return hf.Trainer(model, arguments, train_dataset=random_rows(6), eval_dataset=random_rows(2), **options)


def trained(model, folder, settings, **options):
    torch.manual_seed(1)
    before = copy.deepcopy(model.state_dict())
    trainer = trainer_of(model, folder, settings, **options)
    trainer.train()
    log = trainer.state.log_history
    return Run(
        losses=torch.tensor([entry["loss"] for entry in log if "loss" in entry]),
        evaluation_losses=torch.tensor([entry["eval_loss"] for entry in log if "eval_loss" in entry]),
        updates={name: value - before[name] for name, value in model.state_dict().items()},
    )


def trained_with_deferred_logits(model, folder, settings, **options):
    """Trains a copy, whose logits must stay in pieces in every step. An evaluation may read its own."""
    model, kinds, materialize = accel.convert(copy.deepcopy(model), defer_logits=True), set(), tiled.materialize

    def only_in_evaluation(matrix):
        assert not model.training, "the logits or their gradient were computed whole"
        return materialize(matrix)

    model.register_forward_hook(lambda module, _, output: kinds.add(type(output.logits)) if module.training else None)
    with kernels_run(), mock.patch.object(tiled, "materialize", only_in_evaluation):
        run = trained(model, folder, settings, **options)
    assert kinds == {DeferredLogits}
    return run


def assert_same_training(found, expected):
    assert len(found.losses) == 3
    assert_close(found.losses, expected.losses)
    assert_close(found.updates, expected.updates, rtol=1e-5, atol=5e-7)  # a few roundings of a weight near 1


ACCUMULATION, SMOOTHING = {"gradient_accumulation_steps": 2}, {"label_smoothing_factor": 0.1}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        pytest.param("tied_gpt2", {}, id="defaults", marks=pytest.mark.slow),
        pytest.param("llama", ACCUMULATION, id="accumulation", marks=pytest.mark.slow),
        pytest.param("llama", ACCUMULATION | SMOOTHING, id="shifted_smoothing"),
        pytest.param("bart", SMOOTHING, id="smoothing", marks=pytest.mark.slow),
    ],
)
def test_training_with_deferred_logits_follows_torch(tmp_path, name, settings):
    model = language_model(name)
    found = trained_with_deferred_logits(model, tmp_path, settings)
    assert_same_training(found, trained(model, tmp_path, settings))


def step_recorder(leader=None):
    """A callback that notes each step's gradients, and starts the next step from the weights that `leader` had."""
    import transformers as hf

    class StepRecorder(hf.TrainerCallback):
        gradients, weights = [], []

        def on_pre_optimizer_step(self, *_, model, **__):
            self.gradients.append({name: weight.grad.clone() for name, weight in model.named_parameters()})

        def on_step_end(self, *_, model, **__):
            if leader is not None:
                model.load_state_dict(leader.weights[len(self.weights)])
            self.weights.append(copy.deepcopy(model.state_dict()))

        def gradients_of(self, name):
            return torch.stack([step[name] for step in self.gradients])

    return StepRecorder()


@pytest.mark.slow
@pytest.mark.parametrize("settings", [ACCUMULATION, SMOOTHING], ids=["accumulation", "smoothing"])
def test_training_with_deferred_logits_under_autocast_rounds_like_torch(tmp_path, settings):
    """All runs take their steps at the same weights. Left alone they drift apart, and errors then differ by chance."""
    model, in_bfloat16, exact = language_model("llama"), settings | {"bf16": True}, step_recorder()
    found, plain = step_recorder(exact), step_recorder(exact)
    trained(copy.deepcopy(model), tmp_path, settings, callbacks=[exact])
    run = trained_with_deferred_logits(model, tmp_path, in_bfloat16, callbacks=[found])
    assert_close(run.losses, trained(model, tmp_path, in_bfloat16, callbacks=[plain]).losses, rtol=1e-4, atol=0)
    for name, _ in model.named_parameters():
        error, torchs_error = ((each.gradients_of(name) - exact.gradients_of(name)).norm() for each in (found, plain))
        assert 0 < error <= 1.5 * torchs_error, name


@pytest.mark.parametrize("metrics_read", quick_and_slow(["logits"], ["argmax", "nothing"]))
def test_evaluation_with_deferred_logits_follows_torch(tmp_path, metrics_read):
    """It runs between the steps, and what it reads must not end the deferring in those."""
    model, settings, seen = language_model("llama"), {"eval_strategy": "steps", "eval_steps": 1}, []

    def metrics(prediction):
        seen.append(prediction.predictions)
        return {}

    options = {} if metrics_read == "nothing" else {"compute_metrics": metrics}
    if metrics_read == "argmax":
        options["preprocess_logits_for_metrics"] = lambda logits, labels: logits.argmax(-1)
    found = trained_with_deferred_logits(model, tmp_path, settings, **options)
    expected = trained(model, tmp_path, settings, **options)
    assert_same_training(found, expected)
    assert len(found.evaluation_losses) == 3
    assert_close(found.evaluation_losses, expected.evaluation_losses)
    assert len(seen) == (0 if metrics_read == "nothing" else 6)
    for ours, torchs in zip(seen[:3], seen[3:], strict=True):
        assert_same_to_rounding(ours, torchs, metrics_read)


def test_evaluation_of_the_loss_keeps_the_logits_in_pieces(tmp_path):
    trainer = trainer_of(accel.convert(language_model("llama"), defer_logits=True), tmp_path, {})
    assert peak_bytes(trainer.evaluate) < LOGITS * torch.float32.itemsize
