import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import DataLoader

from tests.sampling.cases import all_ranks, epoch_of, flat
from tests.trainers.scripts.run import BUDGET, EPOCHS, SAVE_EVERY, Indices
from torchdata_kit import ConfigError, DDPIndexBatchSampler

ROOT = Path(__file__).parents[2]
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def torchrun(trainer, folder, name, kill_at):
    """Run a script on two processes: its exit status, its output, and each rank's batches."""
    command = [
        *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
        *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"),
        f"--rdzv-endpoint={folder / name}.launch",
        *("-m", f"tests.trainers.scripts.with_{trainer}", folder, name, str(kill_at)),
    ]
    environment = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": LOOPBACK,
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        "ACCELERATE_USE_CPU": "true",
    }
    output = folder / f"{name}.txt"
    with output.open("w") as file:
        launcher = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=file, stderr=file)
    try:
        launcher.wait(timeout=240)
    finally:
        launcher.terminate()  # torchrun passes this on to its ranks
        launcher.wait()
    logs = sorted(folder.glob(f"{name}-*.jsonl"))
    assert len(logs) == 2, output.read_text()
    batches = [list(map(json.loads, log.read_text().splitlines())) for log in logs]
    return launcher.returncode, output.read_text(), batches


@pytest.mark.parametrize("trainer", ["torchrun", "lightning", "accelerate"])
def test_two_processes_killed_in_mid_epoch_resume_and_train_on_every_item_once(trainer, tmp_path):
    samplers = all_ranks(2, lengths=Indices.lengths, max_tokens=BUDGET)
    saved_at, killed_at = 2 * SAVE_EVERY, 2 * SAVE_EVERY + 2
    assert len(samplers[0]) < saved_at < killed_at < 2 * len(samplers[0])

    status, output, before = torchrun(trainer, tmp_path, "killed", killed_at)
    assert status != 0
    assert list(map(len, before)) == [killed_at] * 2, output
    status, output, after = torchrun(trainer, tmp_path, "resumed", -1)
    assert status == 0, output

    trained = [one[:saved_at] + other for one, other in zip(before, after, strict=True)]
    assert sorted(flat(flat(trained))) == [[i, e] for i in range(150) for e in range(EPOCHS)]
    for sampler, batches in zip(samplers, trained, strict=True):
        unbroken = flat(epoch_of([sampler], epoch)[0] for epoch in range(EPOCHS))
        assert [[index for index, _ in batch] for batch in batches] == unbroken
    torch.testing.assert_close(*(torch.load(tmp_path / f"resumed-{rank}.pt") for rank in range(2)))


def test_the_process_group_outranks_the_environment_and_an_earlier_guess(monkeypatch, tmp_path):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    guessed, given = DDPIndexBatchSampler(range(12), 4), DDPIndexBatchSampler(range(12), 4, 2)
    dist.init_process_group("gloo", (tmp_path / "group").as_uri(), rank=0, world_size=1)
    try:
        assert len(list(DDPIndexBatchSampler(range(12), 4))) == 3
        assert len(list(given)) == 2
        with pytest.raises(ConfigError, match=r"Build it once torch\.distributed is initialised"):
            list(guessed)
    finally:
        dist.destroy_process_group()


def prepared(sampler, rank):
    loader = DataLoader(Indices(), batch_sampler=sampler, collate_fn=list)
    return prepare_data_loader(loader, num_processes=2, process_index=rank, even_batches=False)


def test_accelerate_may_not_shard_a_ranks_batches_again():
    with pytest.raises(ConfigError, match="1/2 of the data"):
        list(prepared(DDPIndexBatchSampler(range(150), 4, num_replicas=2), rank=0))


def test_accelerate_may_shard_a_sampler_for_one_rank():
    loaders = [prepared(DDPIndexBatchSampler(range(150), 4, num_replicas=1), r) for r in range(2)]
    for loader in loaders:
        loader.set_epoch(5)
    for epoch in 5, 6:
        assert sorted(flat(flat(loaders))) == [(index, epoch) for index in range(150)]


def test_accelerate_resetting_the_epoch_gets_a_warning():
    sampler = DDPIndexBatchSampler(range(150), 4, num_replicas=1)
    loader = prepared(sampler, rank=0)
    sampler.set_epoch(5)
    with pytest.warns(UserWarning, match="from epoch 5 to 0"):
        list(loader)


def test_the_recipes_in_the_docs_are_lines_of_the_scripts_that_run_here():
    page = (ROOT / "docs" / "distributed.md").read_text()
    recipes = re.findall(r"<!-- not run: .*?(with_\w+\.py) .*?-->\n```python\n(.*?)```", page, re.S)
    assert len(recipes) == page.count("<!-- not run") > 0
    for script, recipe in recipes:
        source = (Path(__file__).parent / "scripts" / script).read_text()
        rest = "".join(source.replace("run.loss(", "loss(").split())
        for line in filter(str.strip, recipe.splitlines()):
            _, found, rest = rest.partition("".join(line.split()))
            assert found, f"{script} lacks this line, or has it earlier: {line}"
