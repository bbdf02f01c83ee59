"""Locks between processes, which a process loses when it dies."""

import filelock

# Without flock, filelock falls back to locks that are marker files. Before 4.3, which needs Python
# 3.11, one process could take another's. So there the cache is refused, like a read-only one.
SOFT_LOCKS_ARE_SAFE = tuple(map(int, filelock.__version__.split(".")[:2])) >= (4, 3)


def file_lock(path: str) -> filelock.BaseFileLock:
    """A lock that any thread may release. Taking it is an ``OSError`` where no lock is safe."""
    return filelock.FileLock(path, thread_local=False, fallback_to_soft=SOFT_LOCKS_ARE_SAFE)


def is_locked(path: str) -> bool:
    """Whether a living process has this lock."""
    try:
        with file_lock(path).acquire(timeout=0):
            return False
    except filelock.Timeout:
        return True
