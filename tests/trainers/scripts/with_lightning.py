import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from tests.trainers.scripts.run import BUDGET, EPOCHS, SAVE_EVERY, Indices, Run
from torchdata_kit import DDPIndexBatchSampler, ResumableLoader
from torchdata_kit.trainers import ResumeCallback

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
dataset = Indices()


class Module(lightning.LightningModule):
    def __init__(self, run):
        super().__init__()
        self.run, self.model = run, torch.nn.Linear(2, 1)

    def train_dataloader(self):
        sampler = DDPIndexBatchSampler(lengths=dataset.lengths, max_tokens=BUDGET)
        return ResumableLoader(
            dataset, batch_sampler=sampler, collate_fn=dataset.collate, num_workers=2
        )

    def training_step(self, batch):
        return self.run.loss(self.model, batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def main():
    run = Run()
    path, module = run.folder / "latest.ckpt", Module(run)
    saver = ModelCheckpoint(
        run.folder, "latest", every_n_train_steps=SAVE_EVERY, enable_version_counter=False
    )
    options = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", **QUIET}
    trainer = lightning.Trainer(
        max_epochs=EPOCHS,
        callbacks=[ResumeCallback(), saver],
        use_distributed_sampler=False,
        **options,
    )
    trainer.fit(module, ckpt_path=path if path.exists() else None)
    run.finish(module)


if __name__ == "__main__":
    main()
