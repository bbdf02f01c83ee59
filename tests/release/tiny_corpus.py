"""The clips, encoder and tokenizer that the frozen packs of audio were made from.

A pack knows a clip by its file's bytes, and a tokenizer by its vocabulary, so never change these.
"""

import wave

import numpy as np

RATE = 8000
SAMPLES = {
    "a.wav": [0, 1, -2, 300, -32768, 32767, 7, -7],
    "b.wav": [3, 2, 1, 0],
    "c.wav": [-1, 15, 16, 33, 100, -100, 5, 5, 9, 0, 0, -18],
}
ROWS = {
    "a.wav": "a.wav,a cab,Ann,train",
    "b.wav": "b.wav,é,José,validation",
    "c.wav": "c.wav,a bad cab,Ann,train",
}


def write_corpus(folder, names=tuple(ROWS)):
    folder.mkdir()
    for name in names:
        with wave.open(str(folder / name), "wb") as file:
            file.setparams((1, 2, RATE, 0, "NONE", ""))
            file.writeframes(np.array(SAMPLES[name], "<i2").tobytes())
    lines = ["file_name,text,speaker,split", *(ROWS[name] for name in names)]
    (folder / "metadata.csv").write_text("\n".join(lines), encoding="utf-8")
    return folder


class FirstAndLast:
    """A frame is four samples. Its two codes are its first and its last sample, modulo 16."""

    sample_rate, frame_rate, vocab_size, fingerprint = RATE, RATE / 4, 16, "first and last 1"

    def encode(self, wave, sample_rate):
        frames = np.rint(wave * 32768).astype(int).reshape(-1, 4)
        return np.stack([frames[:, 0], frames[:, 3]]) % 16


class WordTokenizer:
    """As much of a tokenizer of transformers as a packer uses."""

    name_or_path = "tiny/words"

    def get_vocab(self):
        return {"<unk>": 0, "a": 1, "bad": 2, "cab": 3, "dab": 4, "ebb": 5}

    def __call__(self, text):
        return {"input_ids": [self.get_vocab().get(word, 0) for word in text.split()]}
