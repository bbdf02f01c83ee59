"""What the scripts share: data, a process group, and a log of the items trained on."""

import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from tests.sampling.cases import speech_lengths

EPOCHS, BUDGET, SAVE_EVERY = 3, 4000, 5


class Indices:
    lengths = speech_lengths(150)
    collate = staticmethod(torch.tensor)

    def __len__(self):
        return len(self.lengths)

    def __getitem__(self, index):
        return int(index), index.epoch


class Run:
    """One launch, as ``SCRIPT FOLDER NAME KILL_AT``. It dies on receiving batch ``KILL_AT``."""

    def __init__(self):
        self.folder, name, self.kill_at = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
        rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self.log, self.steps = self.folder / f"{name}-{rank}.jsonl", 0
        # Ranks meet in a file, because a TCP store would listen on every interface.
        meeting = (self.folder / f"{name}.group").as_uri()
        dist.init_process_group("gloo", meeting, rank=rank, world_size=world_size)

    def loss(self, model, batch):
        self.receive(batch.tolist())
        return (model(batch / 100) - 1).square().mean()

    def receive(self, items):
        if self.steps == self.kill_at:
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
        self.steps += 1
        with self.log.open("a") as log:
            print(json.dumps(items), file=log)

    def finish(self, model):
        torch.save(list(model.parameters()), self.log.with_suffix(".pt"))
        dist.barrier()
        dist.destroy_process_group()
