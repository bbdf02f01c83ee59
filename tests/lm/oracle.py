"""Templates and batches as plain loops, written from the manual."""

import numpy as np
from hypothesis import strategies as st

from torchdata_kit.lm import Codes, Template, Text, Tokens

N_CODES, N_TEXT_IDS, PAD = 16, 20, 99
SPEECH = Template(
    [
        Tokens(90),
        Text(offset=3),
        Tokens(91),
        Codes(offset=100, stride=N_CODES, loss=True),
        Tokens(92, loss=True),
    ],
    pad_id=PAD,
)
CLONING = Template(
    [Text(offset=3, partner=True), Codes(offset=100, stride=N_CODES, partner=True), *SPEECH.parts],
    pad_id=PAD,
)


def make_records(count=12, codebooks=2, seed=0, speakers=3):
    """Items of 6 to 29 ids under ``SPEECH``, at two codebooks."""
    rng = np.random.default_rng(seed)
    return [
        {
            "id": f"utt{number}",
            "codes": rng.integers(N_CODES, size=(codebooks, rng.integers(1, 11))),
            "text": rng.integers(N_TEXT_IDS, size=rng.integers(1, 7)),
            "speaker": f"speaker{number % speakers}",
        }
        for number in range(count)
    ]


def sequence(parts, record, partner=None):
    ids, labels = [], []
    for part in parts:
        if isinstance(part, Tokens):
            own = list(part.ids)
        elif isinstance(part, Text):
            own = [part.offset + int(id) for id in (partner if part.partner else record)["text"]]
        else:
            codes = (partner if part.partner else record)["codes"]
            own = [
                part.offset + k * part.stride + int(codes[k][frame])
                for frame in range(len(codes[0]))[: part.max_frames]
                for k in range(len(codes))[: part.n_codebooks]
            ]
        ids += own
        labels += own if part.loss else [-100] * len(own)
    return {"input_ids": ids, "labels": [-100, *labels[1:]]}


def padded(items):
    width = max(len(item["input_ids"]) for item in items)
    batch = {"input_ids": [], "attention_mask": [], "labels": []}
    for item in items:
        rest = width - len(item["input_ids"])
        batch["input_ids"].append(item["input_ids"] + [PAD] * rest)
        batch["attention_mask"].append([1] * (width - rest) + [0] * rest)
        batch["labels"].append(item["labels"] + [-100] * rest)
    return batch


def packed(items, row_length):
    rows = [[]]
    for item in items:
        if sum(len(each["input_ids"]) for each in [*rows[-1], item]) > row_length:
            rows.append([])
        rows[-1].append(item)
    for row in rows:
        if rest := row_length - sum(len(item["input_ids"]) for item in row):
            row.append({"input_ids": [PAD] * rest, "labels": [-100] * rest})
    lengths = [len(item["input_ids"]) for row in rows for item in row]
    bounds = [sum(lengths[:end]) for end in range(len(lengths) + 1)]
    return {
        "input_ids": [[id for item in row for id in item["input_ids"]] for row in rows],
        "labels": [[id for item in row for id in item["labels"]] for row in rows],
        "position_ids": [[n for item in row for n in range(len(item["labels"]))] for row in rows],
        "cu_seq_lens_q": bounds,
        "cu_seq_lens_k": bounds,
        "max_length_q": max(lengths),
        "max_length_k": max(lengths),
        "use_cache": False,
    }


@st.composite
def templates(draw, codebooks, partners=True):
    """Any parts around the item's own codes, which a closing token or nothing follows."""
    partner = st.booleans() if partners else st.just(False)

    def codes(partner):
        return st.builds(
            Codes,
            offset=st.just(offset),
            stride=st.just(stride),
            n_codebooks=st.none() | st.integers(1, codebooks),
            max_frames=st.none() | st.integers(1, 8),
            loss=st.booleans(),
            partner=partner,
        )

    offset, stride = draw(st.sampled_from([100, 2**40])), draw(st.sampled_from([0, N_CODES, 4096]))
    ids = st.lists(st.integers(0, 98), min_size=1, max_size=3)
    tokens = st.builds(lambda ids, loss: Tokens(*ids, loss=loss), ids, st.booleans())
    text = st.builds(Text, offset=st.integers(0, 50), loss=st.booleans(), partner=partner)
    before = draw(
        st.lists(tokens | text | codes(st.just(True)) if partners else tokens | text, max_size=4)
    )
    own = draw(codes(st.just(False)))
    after = draw(st.just([]) | st.builds(lambda a, b: [a, *b], tokens, st.lists(text, max_size=1)))
    return Template([*before, own, *after], pad_id=PAD), len(before)
