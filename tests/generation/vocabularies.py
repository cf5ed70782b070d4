"""Small tokenizers of each kind that models have, trained on the example story."""

import functools
import json
from pathlib import Path

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers, trainers

STORY = (Path(__file__).parents[2] / "examples" / "story.txt").read_text(encoding="utf-8")
RUNS = [character * length for character in " -" for length in (3, 8, 33, 64)] * 20
SPACE = "\u2581"
# "legacy" is SentencePiece as Llama 2 has it: with a space before the text after every added token.
KINDS = "byte-level", "sentencepiece", "legacy"


def build(kind, special=(), plain=()):
    """Return a new tokenizer, with some added tokens that are special and some that are not."""
    core = tokenizers.Tokenizer.from_str(_trained(kind))
    core.add_special_tokens(list(special))
    core.add_tokens([tokenizers.AddedToken(token, normalized=False) for token in plain])
    return core


@functools.cache
def _trained(kind):
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    if kind == "byte-level":
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        core.decoder = decoders.ByteLevel()
        core.post_processor = tokenizers.processors.ByteLevel(trim_offsets=True)
        _train(core, pre_tokenizers.ByteLevel.alphabet())
        return core.to_str()

    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    _train(core, [])
    trained = json.loads(core.to_str())["model"]
    runs = [(SPACE * length, SPACE * length) for length in (1, 2, 4, 8)]
    names = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *trained["vocab"]]
    names += ["".join(pair) for pair in runs]
    core.model = tokenizers.models.BPE(
        vocab={name: id_ for id_, name in enumerate(names)},
        merges=[*map(tuple, trained["merges"]), *runs],
        unk_token="<unk>",
        byte_fallback=True,
    )
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    if kind == "legacy":
        core.pre_tokenizer = pre_tokenizers.Sequence([])
        core.normalizer = normalizers.Sequence(
            [normalizers.Prepend(SPACE), normalizers.Replace(" ", SPACE)]
        )
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    return core.to_str()


def _train(core, alphabet):
    trainer = trainers.BpeTrainer(vocab_size=600, initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator([STORY, *RUNS], trainer)
