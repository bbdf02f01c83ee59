"""Train a tiny Llama on a pack's text and codes, then let it speak a text into a WAV file.

    torchdata-kit pack codec LJSpeech-1.1/ lj.pack --encoder kyutai/mimi --n-codebooks 8
    python examples/train_lm.py lj.pack --codec kyutai/mimi --out spoken.wav

It needs the ``hf`` extra. The model is small enough for a CPU, and so it can only learn a few clips
by heart. It speaks the first of them.
"""

import argparse
import tempfile

import soundfile
import torch
from transformers import LlamaConfig, LlamaForCausalLM, TrainingArguments

from torchdata_kit import CodecConfig, CodecLMDataset, DDPIndexBatchSampler, Pack, ResumableLoader
from torchdata_kit.lm import Codes, Template, Text, Tokens
from torchdata_kit.trainers import LoaderTrainer

PAD, START_OF_SPEECH, END_OF_SPEECH, FIRST_TEXT_ID = range(4)


def template_for(pack):
    """The template, and how many ids it has: three special ones, the text's, each codebook's."""
    config = CodecConfig.from_pack(pack)
    n_codes, n_codebooks = config.audio_vocab_size, config.n_codebooks
    offset = FIRST_TEXT_ID + config.text_vocab_size
    parts = [
        Text(offset=FIRST_TEXT_ID),
        Tokens(START_OF_SPEECH),
        Codes(offset=offset, stride=n_codes, n_codebooks=n_codebooks, loss=True),
        Tokens(END_OF_SPEECH, loss=True),
    ]
    return Template(parts, pad_id=PAD), offset + n_codebooks * n_codes


def train(dataset, vocab_size, steps):
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=vocab_size,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=dataset.row_length,
        pad_token_id=PAD,
        bos_token_id=None,
        eos_token_id=END_OF_SPEECH,
    )
    model, width = LlamaForCausalLM(config), dataset.row_length
    sampler = DDPIndexBatchSampler(lengths=dataset.lengths, max_tokens=2 * width, row_length=width)
    with tempfile.TemporaryDirectory() as scratch:
        args = TrainingArguments(
            scratch, max_steps=steps, learning_rate=1e-2, logging_steps=0.1, save_strategy="no"
        )
        loader = ResumableLoader(dataset, batch_sampler=sampler)
        trainer = LoaderTrainer(model=model, args=args, train_loader=loader)
        trainer.train()
    return model.eval(), [log["loss"] for log in trainer.state.log_history if "loss" in log]


def speak(model, template, record):
    """The codes ``[K, T]`` that the model gives for a record's text."""
    prompt, codes = template.prompt(record).to(model.device), template.parts[2]

    def allowed_ids(_, ids):
        """Those of the codebook whose turn it is. Speech may end after any whole frame."""
        frames, codebook = divmod(len(ids) - len(prompt), codes.n_codebooks)
        first = codes.offset + codebook * codes.stride
        may_end = frames > 0 and codebook == 0
        return [*range(first, first + codes.stride), *[END_OF_SPEECH] * may_end]

    ids = model.generate(
        prompt[None],
        max_length=model.config.max_position_embeddings,
        prefix_allowed_tokens_fn=allowed_ids,
    )
    return template.parse(ids[0, len(prompt) :]).cpu()


def load_codec(name, n_codebooks):
    from torchdata_kit import PretrainedCodec

    return PretrainedCodec(name, n_codebooks=n_codebooks)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pack", help="a codec pack with texts and a train split")
    parser.add_argument("--codec", default="kyutai/mimi", help="the codec that made the pack")
    parser.add_argument("--out", default="spoken.wav")
    parser.add_argument("--clips", type=int, default=4, help="how many of the shortest to learn")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--row-length", type=int, default=768)
    options = parser.parse_args(arguments)

    pack = Pack(options.pack)
    template, vocab_size = template_for(pack)
    dataset = CodecLMDataset(pack, template=template, row_length=options.row_length)
    dataset = dataset.select(dataset.ordered_indices()[: options.clips])
    print(dataset)
    codec = load_codec(options.codec, template.parts[2].n_codebooks)
    model, losses = train(dataset, vocab_size, options.steps)

    record = pack[int(pack.index["id"].eq(dataset.ids[0]).argmax())]
    spoken = speak(model, template, record).numpy()
    real = record["codes"][: len(spoken)]
    frames = min(spoken.shape[1], real.shape[1])
    share = (spoken[:, :frames] == real[:, :frames]).sum() / max(spoken.size, real.size)
    print(
        f"{record['id']}: {spoken.shape[1]} frames for {real.shape[1]}, {share:.1%} of codes equal"
    )
    soundfile.write(options.out, codec.decode(spoken), codec.sample_rate)
    print(f"Wrote {options.out}")
    return losses, share


if __name__ == "__main__":
    main()
