"""Get a loader's next batches on a thread, while the training loop works on the current one."""

import threading
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

# The first batch of a window has to map its shards, which can take a few steps' time.
_BATCHES_AHEAD = 4
_END = object()


class Lookahead:
    """Keeps the passes of one loader a few batches ahead. Only one is at work at a time."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts idle."""
        return Lookahead, ()

    def over(self, batches: Iterator[Any]) -> Generator[Any, None, None]:
        """The same batches. An error is raised where its batch would have come.

        The caller's own thread takes the first, since that starts the workers and draws their seed.
        """

        def take() -> Any:
            with self._lock:
                return next(batches, _END)

        batch, thread = take(), ThreadPoolExecutor(1, "next batch")
        coming = deque(thread.submit(take) for _ in range(_BATCHES_AHEAD - 1))
        try:
            while batch is not _END:
                coming.append(thread.submit(take))
                yield batch
                batch = coming.popleft().result()
        finally:
            for future in coming:  # ``cancel_futures=True`` fails while the interpreter exits.
                future.cancel()
            thread.shutdown()
