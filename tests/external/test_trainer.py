import pytest
import torch

import accel

from ..support import ROOT, kernels_run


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
