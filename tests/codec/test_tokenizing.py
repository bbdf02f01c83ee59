import numpy as np
import pyarrow as pa
import pytest
import tokenizers
import transformers

from torchdata_kit import CodecConfig, CodecMaskDataset, ConfigError, DataError, Pack
from torchdata_kit.codec.tokenizing import Tokenizer, with_texts
from torchdata_kit.pack.append import Appender
from torchdata_kit.pack.index import build_index
from torchdata_kit.pack.shards import ShardWriter
from torchdata_kit.storage.location import Location


def ids(tokenizer, *texts):
    return [tokenizer.ids(text, "the item 'a'").tolist() for text in texts]


def word_tokenizer(words, folder):
    model = tokenizers.models.WordLevel({word: id for id, word in enumerate(words)}, words[0])
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)
    return folder


def test_characters_are_numbered_as_they_come_after_any_known_ones():
    tokenizer = Tokenizer(vocab={"b": 4})
    assert ids(tokenizer, "aba", "", None, "é a") == [[5, 4, 5], [], [], [6, 7, 5]]
    vocab = {"b": 4, "a": 5, "é": 6, " ": 7}
    assert tokenizer.metadata == {"tokenizer": "characters", "vocab": vocab, "text_vocab_size": 8}
    with pytest.raises(DataError, match="the item 'a': the symbol 'c' is not in vocab"):
        ids(Tokenizer(vocab=vocab, is_fixed=True), "abc")


def test_a_function_gives_symbols_or_ids_but_not_both():
    assert ids(Tokenizer(str.split), "to be to") == [[0, 1, 0]]
    tokenizer = Tokenizer(lambda text: list(text.encode()) if text.islower() else [text])
    assert ids(tokenizer, "ab") == [[97, 98]]
    assert (tokenizer.metadata["vocab"], tokenizer.metadata["text_vocab_size"]) == ({}, 99)
    with pytest.raises(ConfigError, match="ids and others symbols"):
        ids(tokenizer, "A")


@pytest.mark.parametrize("result", ["ab", None, {"input_ids": [1]}, [[1]], [-1], [0.5], ["a", 1]])
def test_a_function_that_gives_anything_else_is_refused(result):
    with pytest.raises(ConfigError, match="must give a list of ids or of symbols"):
        ids(Tokenizer(lambda text: result), "ab")


def test_a_pretrained_tokenizer_is_known_by_its_content(tmp_path):
    words = ["?", "to", "be", "unused"]
    first = Tokenizer(word_tokenizer(words, tmp_path / "first"))
    assert ids(first, "to be or") == [[1, 2, 0]]
    assert (first.metadata["text_vocab_size"], first.metadata["tokenizer_name"]) == (4, "first")
    loaded = transformers.AutoTokenizer.from_pretrained(word_tokenizer(words, tmp_path / "copy"))
    assert Tokenizer(loaded).metadata["tokenizer"] == first.metadata["tokenizer"]
    other = Tokenizer(word_tokenizer(["?", "be", "to", "unused"], tmp_path / "other"))
    assert other.metadata["tokenizer"] != first.metadata["tokenizer"]


def test_what_is_no_tokenizer_is_refused(tmp_path):
    transformers.GPT2Config().save_pretrained(tmp_path / "config")
    for given in (5, tmp_path, tmp_path / "absent", tmp_path / "config", "not a/Hub/name"):
        with pytest.raises(ConfigError, match="tokenizer"):
            Tokenizer(given)


def append_captions(folder, name, captions):
    """Append rows that all share one clip."""
    appender = Appender(Location.of(folder))
    tokenizer = Tokenizer(vocab=appender.metadata.get("vocab"))
    writer, count = ShardWriter(appender.folder), len(captions)
    writer.add({"codes": np.full((2, 30), ord(name))}, name)
    stored, rows = writer.finish(), pa.table({"id": [name] * count, "split": ["train"] * count})
    index = build_index(rows, np.arange(count), stored.table().take([0] * count))
    texts = pa.chunked_array([captions])
    stored, index = with_texts(appender.folder, stored, index, texts, tokenizer)
    appender.commit("codec", tokenizer.metadata, stored, index)


def test_rows_of_one_clip_keep_their_own_texts_and_an_append_extends_the_vocabulary(folder):
    append_captions(folder, "a", ["abb", "", "ba"])
    append_captions(folder, "b", ["cab"])
    assert Pack(folder).metadata["vocab"] == {"a": 0, "b": 1, "c": 2}
    dataset = CodecMaskDataset(folder, "train", CodecConfig.from_pack(folder))
    assert [dataset[n]["x"].tolist() for n in range(4)] == [[0, 1, 1], [], [1, 0], [2, 0, 1]]
    assert dataset.config.text_vocab_size == 3
