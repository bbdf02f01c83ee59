import torch
from accelerate import Accelerator
from accelerate.utils import send_to_device

from tests.trainers.scripts.run import BUDGET, EPOCHS, SAVE_EVERY, Indices, Run
from torchdata_kit import DDPIndexBatchSampler, ResumableLoader


def main():
    run, dataset = Run(), Indices()
    path = run.folder / "checkpoint"
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    accelerator = Accelerator()
    sampler = DDPIndexBatchSampler(lengths=dataset.lengths, max_tokens=BUDGET)
    loader = ResumableLoader(
        dataset, batch_sampler=sampler, collate_fn=dataset.collate, num_workers=2
    )
    model, optimizer = accelerator.prepare(model, optimizer)  # not the loader
    accelerator.register_for_checkpointing(loader)
    if path.exists():
        accelerator.load_state(path)

    for epoch in range(sampler.epoch, EPOCHS):
        loader.set_epoch(epoch)
        for batch in loader:
            batch = send_to_device(batch, accelerator.device)
            accelerator.backward(run.loss(model, batch))
            optimizer.step()
            optimizer.zero_grad()
            if run.steps % SAVE_EVERY == 0:
                accelerator.save_state(path)
    run.finish(model)


if __name__ == "__main__":
    main()
