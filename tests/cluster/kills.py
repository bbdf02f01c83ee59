"""SIGKILL at a chosen point of a job's work. No clock decides, so any machine gets there."""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
from concurrent.futures import Executor
from functools import partial

from torchdata_kit.storage import publishing


def count_steps(job, *arguments, **settings):
    """Run a job to its end, and count its steps.

    A step is one line of the module that writes and deletes files, in any thread or worker.
    """
    status, steps = _run(partial(job, *arguments, **settings), fatal_step=None)
    assert status == 0
    return steps


def kill_at(step, job, *arguments, **settings):
    """Run a job until one of its processes is at that step. The others die wherever they are."""
    status, _ = _run(partial(job, *arguments, **settings), fatal_step=step)
    assert status == -signal.SIGKILL


def _run(job, fatal_step):
    fork = multiprocessing.get_context("fork")
    steps = fork.Value("q", 0)

    def on_line(frame, event, _):
        if event == "line":
            with steps.get_lock():
                if steps.value == fatal_step:
                    os.killpg(0, signal.SIGKILL)
                steps.value += 1
        return on_line

    def on_call(frame, event, _):
        return on_line if frame.f_globals is vars(publishing) else None

    def run():
        os.setsid()  # A process group for the job and its workers alone.
        threading.settrace(on_call)
        sys.settrace(on_call)
        job()

    (process := fork.Process(target=run)).start()
    try:
        process.join()
    finally:
        process.kill()  # If the test timed out. Its workers follow it.
    return process.exitcode, steps.get_obj().value  # Not through the lock, whose holder is dead.


@contextlib.contextmanager
def losing_a_worker(client, number, when, marker):
    """An executor on a cluster of two, of which exactly one must have died when the block ends."""
    before = set(client.run(os.getpid).values())
    yield _KillingOneWorker(client.get_executor(pure=False), number, when, marker)
    client.wait_for_workers(2)
    assert len(before - set(client.run(os.getpid).values())) == 1


class _KillingOneWorker(Executor):
    """Passes tasks on, and kills the worker that first runs the one with this number."""

    def __init__(self, executor, number, when, marker):
        self.executor, self.tasks_before, self.fate = executor, number, (when, marker)

    def submit(self, task):
        if self.tasks_before == 0:
            task = partial(_die_once, task, *self.fate)
        self.tasks_before -= 1
        return self.executor.submit(task)


def _die_once(task, when, marker):
    if marker.exists():
        return task()
    marker.touch()
    if when == "in mid-write":
        os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
    task()
    return os.kill(os.getpid(), signal.SIGKILL)
