"""Read the items of a batch from their sources, through the user's functions if there are any."""

from dataclasses import dataclass

from torchdata_kit.batching.bad_items import ErrorPolicy
from torchdata_kit.batching.keys import Keys
from torchdata_kit.batching.ragged_batch import RaggedBatch
from torchdata_kit.batching.selection import Selection
from torchdata_kit.batching.source import Source
from torchdata_kit.batching.transforms import BadResultError, LongerItemError, RecordFunctions
from torchdata_kit.errors import DataError
from torchdata_kit.tensors import Ints


@dataclass(frozen=True)
class BatchReader:
    """Reads main arrays and these ``columns``. Only ``functions`` make it build a dict an item."""

    columns: tuple[str, ...]
    functions: RecordFunctions | None
    errors: ErrorPolicy

    def read(self, selection: Selection, items: Ints, epoch_keys: Keys) -> tuple[RaggedBatch, Keys]:
        """Those of the items that can be used, which may be none, and the random key of each."""
        keys = selection.keys[items] ^ epoch_keys
        if len(selection.sources) == 1:
            batch = self._read(selection.sources[0], selection.rows[items], keys)
        else:
            parts = []
            for source, places, rows in selection.by_source(items):
                parts.append(part := self._read(source, rows, keys[places]))
                part.places = places[part.places]
            batch = RaggedBatch.merge(parts)
        return batch, keys if len(batch.places) == len(keys) else keys[batch.places]

    def _read(self, source: Source, rows: Ints, keys: Keys) -> RaggedBatch:
        def report(row: int, cause: str) -> None:
            self.errors.report(f"{source.describe(row)}: {cause}")

        if self.functions is None:
            return source.read(rows, self.columns, report)
        records = {}
        for place, stored in source.records(rows, source.column_names, report).items():
            try:
                record = self.functions.transformed(stored, keys[place], self.columns)
            except LongerItemError as error:
                raise DataError(f"{source.describe(rows[place])}: {error}") from None
            except BadResultError as error:
                report(rows[place], str(error))
            else:
                records[place] = self.functions.finished(record, keys[place])
        columns = (*self.columns, *self.functions.added_columns)
        return RaggedBatch.of(records, source.main_arrays, columns)
