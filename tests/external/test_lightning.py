import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import accel
from accel.optim import FusedAdamW

from ..optim.support import USUAL, each_rule, torchs
from ..support import kernels_run

pytestmark = pytest.mark.slow
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


def network():
    return nn.Sequential(nn.Linear(16, 256), nn.ReLU(), nn.Linear(256, 1))


def fit(model, make_optimizer, steps=12, resume_from=None, in_backward=False, **settings):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.losses, self.automatic_optimization = model, [], not in_backward

        def training_step(self, batch):
            loss = (self.model(batch).float() - batch.sum(1, keepdim=True)).square().mean()
            self.losses.append(loss.item())
            if in_backward:
                with self.optimizers(use_pl_optimizer=in_backward == "wrapped").step_in_backward():
                    self.manual_backward(loss)
            return loss

        def configure_optimizers(self):
            return make_optimizer(self.parameters())

    batches = torch.utils.data.DataLoader(torch.randn(128, 16, generator=torch.Generator().manual_seed(1)), 128)
    trainer = lightning.Trainer(max_epochs=steps, accelerator="cpu", **QUIET, **settings)
    trainer.fit(task := Task(), batches, ckpt_path=resume_from)
    return trainer, task.losses


@each_rule
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_training_with_lightnings_clipping_follows_torch(kind, precision):
    model, settings = network(), {"precision": precision, "gradient_clip_val": 1.0}
    _, expected = fit(copy.deepcopy(model), lambda params: torchs(kind, params), **settings)
    with kernels_run(3 * 12):
        _, found = fit(accel.convert(model), lambda params: kind(params, **USUAL[kind]), **settings)
    assert found == pytest.approx(expected, rel=1e-4 if precision == "32-true" else 2**-6) and found[-1] < found[0] / 2


def test_clipping_in_the_step_and_resuming(tmp_path):
    def ours(params):
        return FusedAdamW(params, max_grad_norm=1.0, **USUAL[FusedAdamW])

    model, resumed = network(), network()
    fit(reference := copy.deepcopy(model), lambda params: torchs(FusedAdamW, params), gradient_clip_val=1.0)
    fit(model, ours, steps=5)[0].save_checkpoint(path := tmp_path / "run.ckpt")
    with kernels_run(3 * 7, 3 * 7):
        fit(resumed, ours, resume_from=path)
    assert_close(resumed.state_dict(), reference.state_dict())


@pytest.mark.filterwarnings("ignore:step_in_backward.*overridden")  # Lightning's wrapper has a `step` of its own
@pytest.mark.parametrize("how", ["wrapped", "bare"])
def test_stepping_in_a_manual_backward(how):
    model = network()
    fit(reference := copy.deepcopy(model), lambda params: torchs(FusedAdamW, params))
    with kernels_run(2 * 12):
        fit(model, lambda params: FusedAdamW(params, **USUAL[FusedAdamW]), in_backward=how)
    assert_close(model.state_dict(), reference.state_dict())
