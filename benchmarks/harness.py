"""What every benchmark shares: its options, side-by-side timing, and targets."""

import argparse
import statistics
import time
from pathlib import Path


def arguments(description):
    """A parser with the options that ``nox -s bench`` hands to every benchmark."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--original", type=Path, help="the folder that holds originals.py")
    parser.add_argument("--data", type=Path, help="the folder of real data; default: generate some")
    return parser


def interleave(contenders, rounds=5, clock=time.process_time):
    """Median seconds per unit of work, for each named function.

    A function returns how many units (items, batches, bytes) it did. All take turns, after one
    untimed round, so that a change in the machine's load falls on each alike.
    """
    costs = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, work in contenders.items():
            start = clock()
            units = work()
            costs[name].append((clock() - start) / units)
    return {name: statistics.median(seconds[1:]) for name, seconds in costs.items()}


class Targets:
    """Prints each figure beside its target. ``finish`` exits with 1 if any was missed."""

    def __init__(self):
        self.missed = []

    def at_least(self, name, value, bound):
        self._record(name, value, f">= {bound}", value >= bound)

    def at_most(self, name, value, bound):
        self._record(name, value, f"<= {bound}", value <= bound)

    def _record(self, name, value, target, met):
        print(f"{name}: {value:.4g} (target {target}: {'met' if met else 'MISSED'})")
        if not met:
            self.missed.append(name)

    def finish(self):
        if self.missed:
            raise SystemExit(f"Missed: {'; '.join(self.missed)}")
