import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchdata_kit import DataError
from torchdata_kit.merging.revision_chunks import matches, select_chunks


def select(*branches, filters=()):
    return select_chunks("owner/runs", dict.fromkeys(("main", *branches), "commit"), filters)


@pytest.mark.parametrize(
    ("branch", "wanted", "expected"),
    [
        ("a--seed-1--chunk-0_5", "seed-1", True),
        ("a--seed-10--chunk-0_5", "seed-1", False),
        ("a--seed-10--seed-1", "seed-1", True),
        ("a--T-0.85--n-4", "T-0.8", False),
        ("a--T-0.8--n-4", "T-0", False),
        ("a--T-0x8--n-4", "T-0.8", False),
        ("a--seed-10", "seed-", True),
    ],
)
def test_a_filter_never_matches_part_of_a_number(branch, wanted, expected):
    assert matches(branch, wanted) is expected


@given(st.lists(st.tuples(st.integers(0, 12), st.integers(1, 6)), min_size=1, unique=True))
def test_chunks_are_accepted_only_if_they_hold_every_row_once(spans):
    branches = [f"c--chunk-{start}_{start + length}" for start, length in spans]
    held = sorted(row for start, length in spans for row in range(start, start + length))
    if held == list(range(len(held))):
        assert [row for chunk in select(*branches)[1] for row in chunk.rows] == held
    else:
        with pytest.raises(DataError, match=r"gap|overlap"):
            select(*branches)


@pytest.mark.parametrize("ending", ["", "-5", "-5_5", "-9_5", "-5_None", "-5_9-old"])
def test_a_malformed_range_is_refused(ending):
    with pytest.raises(DataError, match=f"c--chunk{ending} does not end in a range"):
        select("c--chunk-0_5", f"c--chunk{ending}")


def test_a_branch_without_a_range_is_used_only_when_it_is_the_only_match(caplog):
    assert select("whole", "c--chunk-0_5", filters=["whole"]) == (
        "whole",
        [("whole", "commit", None)],
    )
    assert select("whole", "c--chunk-0_5") == ("c", [("c--chunk-0_5", "commit", range(5))])
    assert "Leaving out the branch whole" in caplog.text
