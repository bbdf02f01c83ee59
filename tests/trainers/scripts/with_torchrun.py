import torch
import torch.distributed as dist

from tests.trainers.scripts.run import BUDGET, EPOCHS, SAVE_EVERY, Indices, Run
from torchdata_kit import DDPIndexBatchSampler, ResumableLoader


def main():
    run, dataset = Run(), Indices()
    path = run.folder / "checkpoint.pt"
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    sampler = DDPIndexBatchSampler(lengths=dataset.lengths, max_tokens=BUDGET)
    loader = ResumableLoader(
        dataset, batch_sampler=sampler, collate_fn=dataset.collate, num_workers=2
    )
    step = 0
    if path.exists():
        saved = torch.load(path)
        model.load_state_dict(saved["model"])
        loader.load_state_dict(saved["loader"])
        step = saved["step"]

    for epoch in range(sampler.epoch, EPOCHS):
        loader.set_epoch(epoch)
        for batch in loader:
            run.loss(model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            if step % SAVE_EVERY == 0 and dist.get_rank() == 0:
                saved = {"model": model.state_dict(), "loader": loader.state_dict(), "step": step}
                torch.save(saved, path)
    run.finish(model)


if __name__ == "__main__":
    main()
