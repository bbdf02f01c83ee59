"""What a pattern costs, as a multiple of copying its input with ``tensor.clone()``."""

import torch

from benchmarks.harness import Targets, arguments, interleave
from tests.support.originals import load_originals
from torchdata_kit import CoarseFirstPattern, DelayPattern, UnrolledPattern

BATCH, CODEBOOKS, FRAMES, FILL = 32, 8, 1500, 2048
CALLS, ROUNDS = 100, 9


def on_each(function, inputs):
    def work():
        for x in inputs:
            function(x)
        return len(inputs)

    return work


def compare(title, functions, inputs):
    """Print and return each function's cost in clones of the same inputs."""
    functions = {"clone": torch.clone, **functions}
    costs = interleave({name: on_each(f, inputs) for name, f in functions.items()}, ROUNDS)
    print(title)
    for name, seconds in costs.items():
        print(f"  {name:<34}{seconds * 1e6:9.0f} µs {seconds / costs['clone']:7.2f} clones")
    return {name: seconds / costs["clone"] for name, seconds in costs.items()}


def compare_with_original(folder, pattern, clip):
    original = load_originals(folder).load("codec_dataset").dataset.get_pattern_sequence
    contenders = {
        "original": on_each(lambda x: original(None, x, CODEBOOKS, FILL), [clip]),
        "ours": on_each(pattern.apply, [clip] * CALLS),
    }
    if not torch.equal(original(None, clip, CODEBOOKS, FILL), pattern.apply(clip)):
        raise SystemExit("The original gives another sequence.")
    for name, seconds in interleave(contenders).items():
        print(f"One clip {list(clip.shape)}, {name}: {seconds * 1e6:.0f} µs")


def main():
    options = arguments(__doc__).parse_args()
    torch.set_num_threads(1)  # idle threads spin, which CPU time would count
    torch.manual_seed(0)
    codes = torch.randint(FILL, (BATCH, CODEBOOKS, FRAMES))
    similar, mixed = (torch.randint(shortest, FRAMES + 1, (BATCH,)) for shortest in (1450, 750))
    delay = DelayPattern(CODEBOOKS, FILL)

    fixed = compare(
        f"int64 {list(codes.shape)}",
        {
            "apply": delay.apply,
            "revert": delay.revert,
            "apply, lengths 1450..1500": lambda x: delay.apply(x, similar),
            "apply, lengths 750..1500": lambda x: delay.apply(x, mixed),
            "CoarseFirstPattern.apply (2x wide)": CoarseFirstPattern(CODEBOOKS - 1, FILL).apply,
            "UnrolledPattern.apply (8x wide)": UnrolledPattern(CODEBOOKS, FILL).apply,
        },
        [codes] * CALLS,
    )
    # Views of one buffer, so that the input is as warm in the cache as it is above.
    buffer = torch.randint(FILL, (BATCH * CODEBOOKS * (FRAMES + CALLS),))
    sizes = (FRAMES - CALLS // 2 + torch.randperm(CALLS)).tolist()
    clips = [buffer[: BATCH * CODEBOOKS * size].view(BATCH, CODEBOOKS, size) for size in sizes]
    changing = compare("A new length with every call", {"apply": delay.apply}, clips)
    if options.original:
        compare_with_original(options.original, delay, codes[0])

    targets = Targets()
    targets.at_most("DelayPattern.apply in clones", fixed["apply"], 4)
    targets.at_most("DelayPattern.apply in clones, changing length", changing["apply"], 4)
    targets.finish()


if __name__ == "__main__":
    main()
