"""Pack 512 x 512 photographs on one core, beside the original script; and a shard's memory."""

import argparse
import contextlib
import io
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from PIL import Image
from sklearn.datasets import load_sample_images  # Two photographs.

from benchmarks.harness import Targets, arguments, interleave
from tests.support.originals import load_originals
from torchdata_kit import pack_image_pairs

ROWS = 16
SEEDS = ["1", "2"]
IMAGES = ROWS * len(SEEDS) * 2


def write_photographs(data):
    """Square crops, saved as JPEGs of quality 95. Gives the entries of seeds.json."""
    photographs = [Image.fromarray(each) for each in load_sample_images().images]
    rng = np.random.default_rng(0)
    entries = [[f"{row:07d}", SEEDS] for row in range(ROWS)]
    for name, seeds in entries:
        (data / name).mkdir(parents=True)
        (data / name / "prompt.json").write_text('{"input": "a photograph", "edit": "crop it"}')
        for seed in seeds:
            for side, photograph in enumerate(photographs):
                left = int(rng.integers(photograph.width - photograph.height))
                crop = photograph.crop((left, 0, left + photograph.height, photograph.height))
                crop.resize((512, 512)).save(data / name / f"{seed}_{side}.jpg", quality=95)
    (data / "seeds.json").write_text(json.dumps(entries))
    return entries


def peak_memory(data, output, entries):
    """The most MiB that the command holds while it writes one shard, and the shard's MiB."""
    (data / "seeds.json").write_text(json.dumps(entries))
    flags = ["--image-format=jpeg", "--num-process=1", f"--max-image={len(entries)}", "--overwrite"]
    command = [sys.executable, "-m", "torchdata_kit", "pack", "image-pairs", data, output, *flags]
    peak = 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as job:
        while job.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                peak = max(peak, job.memory_info().rss)
            time.sleep(0.002)
    assert job.returncode == 0
    return peak / 2**20, (output / "0000.tsv").stat().st_size / 2**20


def main():
    options = arguments(__doc__).parse_args()
    targets = Targets()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        data = folder / "data"
        entries = write_photographs(data)

        def ours(image_format):
            settings = {"image_format": image_format, "num_process": 1, "overwrite": True}
            return pack_image_pairs(data, folder / image_format, **settings).images

        def original():
            (folder / "original").mkdir(exist_ok=True)
            paths = argparse.Namespace(data_dir=data, output_dir=folder / "original")
            with contextlib.redirect_stderr(io.StringIO()):
                script.save_tsv(paths, 0, entries)
            return IMAGES

        contenders = {"png": lambda: ours("png"), "jpeg": lambda: ours("jpeg")}
        if options.original:
            script = load_originals(options.original).load("image_pairs")
            contenders["original"] = original
        seconds = interleave(contenders)
        print(f"{IMAGES} photographs of 512 x 512, one core, CPU time")
        for name, value in seconds.items():
            size = (folder / name / "0000.tsv").stat().st_size / IMAGES / 1024
            print(f"  {name:10}{value * 1000:7.2f} ms an image{size:7.0f} KiB an image")
        if options.original:
            targets.at_least("PNG speed-up", seconds["original"] / seconds["png"], 2)
            targets.at_least("JPEG speed-up", seconds["original"] / seconds["jpeg"], 15)

        peaks = []
        for copies in (8, 80):
            peak, size = peak_memory(data, folder / "large", entries * copies)
            print(f"  a shard of {size:4.0f} MiB: {peak:4.0f} MiB of memory")
            peaks.append(peak)
        targets.at_most("memory for ten times the shard", peaks[1] / peaks[0], 1.2)
    targets.finish()


if __name__ == "__main__":
    main()
