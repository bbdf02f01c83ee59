"""Lightning in one process: every kind of checkpoint, resumed under the same or another budget."""

import lightning
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from tests.sampling.cases import flat
from tests.trainers.scripts import with_lightning
from tests.trainers.scripts.run import EPOCHS, Indices
from torchdata_kit import DDPIndexBatchSampler, ResumableLoader

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "error:Epoch|set_epoch")
BUDGET = 8000
STEPS = len(DDPIndexBatchSampler(lengths=Indices.lengths, max_tokens=BUDGET))


class Module(with_lightning.Module):
    def __init__(self, budget=BUDGET):
        super().__init__(None)
        self.budget, self.batches, self.validated = budget, [], []

    def train_dataloader(self):
        sampler = DDPIndexBatchSampler(lengths=Indices.lengths, max_tokens=self.budget)
        return ResumableLoader(Indices(), batch_sampler=sampler, collate_fn=Indices.collate)

    def val_dataloader(self):
        sampler = DDPIndexBatchSampler(range(4), 4, shuffle=False, even_steps=False)
        return DataLoader(Indices(), batch_sampler=sampler, collate_fn=Indices.collate)

    def training_step(self, batch):
        self.batches.append(batch.tolist())
        return self.model(batch / 100).mean()

    def validation_step(self, batch):
        self.validated.append(self.current_epoch)


class ModuleWithoutHook(Module):
    def on_train_start(self):
        pass


def fit(module, folder, resume=None, **saving):
    saver = ModelCheckpoint(folder, "{step}", save_top_k=-1, **saving)
    options = {"accelerator": "cpu", "num_sanity_val_steps": 0, **with_lightning.QUIET}
    lightning.Trainer(max_epochs=EPOCHS, callbacks=saver, **options).fit(module, ckpt_path=resume)
    return module


@pytest.mark.parametrize(
    ("kind", "budget"),
    [(ModuleWithoutHook, BUDGET), (Module, BUDGET), (Module, 2000), (Module, 20_000)],
)
@pytest.mark.parametrize(
    "saving",
    [
        {"every_n_train_steps": 1},
        {"save_on_train_epoch_end": True},
        {"save_on_train_epoch_end": False},
    ],
    ids=["each step", "epoch end", "after validation"],
)
def test_any_checkpoint_resumes_to_every_item_once_an_epoch(saving, kind, budget, tmp_path):
    unbroken = fit(kind(), tmp_path, **saving).batches
    steps = range(STEPS, 2 * STEPS) if "every_n_train_steps" in saving else [STEPS]
    for step in steps:
        resumed = fit(
            kind(budget), tmp_path / "again", tmp_path / f"step={step}.ckpt", every_n_epochs=0
        )
        assert sorted(flat(unbroken[:step] + resumed.batches)) == [
            [index, epoch] for index in range(150) for epoch in range(EPOCHS)
        ]
        assert resumed.validated[-2:] == [1, 2]
        if budget == BUDGET:
            assert resumed.batches == unbroken[step:]


@pytest.mark.parametrize(("step", "budget"), [(STEPS + 2, 20_000), (STEPS, 2000)])
def test_without_the_hook_an_epoch_that_is_cut_short_gets_a_warning(step, budget, tmp_path):
    fit(Module(), tmp_path, every_n_train_steps=1)
    with pytest.raises(UserWarning, match=r"Epoch 1 is being left \d+ steps early"):
        fit(ModuleWithoutHook(budget), tmp_path / "again", tmp_path / f"step={step}.ckpt")
