"""Keep Lightning's count of batches in line with a resumed loader."""

from torchdata_kit.errors import ConfigError, require_extra
from torchdata_kit.sampling.loader import ResumableLoader

require_extra("lightning", "lightning")

from lightning.pytorch import Callback, LightningModule, Trainer  # noqa: E402
from lightning.pytorch.callbacks import ModelCheckpoint  # noqa: E402


class ResumeCallback(Callback):
    """Lets Lightning resume a ``ResumableLoader`` under another world size or budget.

        lightning.Trainer(callbacks=[ResumeCallback()], use_distributed_sampler=False)

    Lightning saves and restores the loader by itself. But it ends an epoch when its own count of
    batches reaches ``len(loader)``, and the count that it restores is in the old run's batches.
    This callback sets that count from what the loader has left.
    """

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Correct the count. By now Lightning has restored both it and the loader."""
        loader = trainer.train_dataloader
        if not isinstance(loader, ResumableLoader):
            raise ConfigError(
                "ResumeCallback needs one ResumableLoader to train on, but got a "
                f"{type(loader).__name__}. Return a ResumableLoader from train_dataloader."
            )
        # Lightning goes on from `completed`. That is one behind `ready` in a checkpoint that was
        # saved as a batch ended, and Lightning makes up for it later, so the gap must stay.
        batches = trainer.fit_loop.epoch_loop.batch_progress.current
        batches.completed += len(loader) - loader.steps_left - batches.ready

        # ModelCheckpoint forgets which step it last saved. It would save the restored step again
        # one batch later, with that batch counted as done but its gradient not yet applied.
        if trainer.accumulate_grad_batches > 1:
            for saver in trainer.checkpoint_callbacks:
                if isinstance(saver, ModelCheckpoint):
                    saver._last_global_step_saved = trainer.global_step
