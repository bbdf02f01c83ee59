"""Run one of the scripts on two real processes."""

import json
import os
import subprocess
import sys
from pathlib import Path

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
