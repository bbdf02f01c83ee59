from contextlib import nullcontext
from itertools import islice

import torch.distributed as dist

ACCUMULATE = 3


def train_epoch(model, loader, optimizer):
    batches = iter(loader)
    while group := list(islice(batches, ACCUMULATE)):
        total = sum((batch["labels"][:, 1:] != -100).sum() for batch in group)
        dist.all_reduce(total)
        for batch in group:
            with nullcontext() if batch is group[-1] else model.no_sync():
                loss = model(**batch, num_items_in_batch=total.clamp(min=1)).loss
                (loss * dist.get_world_size()).backward()
        optimizer.step()
        optimizer.zero_grad()
