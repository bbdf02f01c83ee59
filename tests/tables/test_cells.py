import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchdata_kit.tables.cells import values_at

VALUES = {
    "int8": st.integers(-128, 127),
    "uint16": st.integers(0, 2**16 - 1),
    "int64": st.integers(-(2**63), 2**63 - 1),
    "uint64": st.integers(0, 2**64 - 1),
    "float32": st.floats(width=32),
    "float64": st.floats(),
    "string": st.text(max_size=4),
    "large_string": st.text(max_size=4),
    "binary": st.binary(max_size=4),
    "bool": st.booleans(),
    "date32": st.dates(),
}


@pytest.mark.parametrize("kind", VALUES)
@settings(max_examples=40)
@given(data=st.data())
def test_values_are_arrows_own_for_slices_chunks_and_nulls(kind, data):
    value = VALUES[kind] | st.none() if data.draw(st.booleans()) else VALUES[kind]
    chunks = data.draw(st.lists(st.lists(value, max_size=6), min_size=1, max_size=2))
    arrays = [pa.array(chunk, kind).slice(data.draw(st.integers(0, 2))) for chunk in chunks]
    for column in (arrays[0], pa.chunked_array(arrays)):
        rows = data.draw(st.lists(st.sampled_from(range(len(column))))) if len(column) else []
        found = values_at(column, np.array(rows, np.int64))
        assert repr(found) == repr([column[row].as_py() for row in rows])  # NaN and types too.
