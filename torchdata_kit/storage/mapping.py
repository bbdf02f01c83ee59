"""Memory-map a local file without holding a file descriptor, as Python's ``mmap`` would."""

import pyarrow as pa

from torchdata_kit.storage.location import Location


def map_file(location: Location) -> memoryview:
    """The file's bytes, read-only. The map lasts as long as any view of it."""
    with pa.memory_map(location.url) as file:
        return memoryview(file.read_buffer()).toreadonly()
