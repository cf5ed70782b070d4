from pathlib import Path

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from transformers import PreTrainedTokenizerFast

from sh_compile.integrations import tokenizing

STORY = (Path(__file__).parents[2] / "examples" / "story.txt").read_text(encoding="utf-8")
WORDS = [*STORY.split()[:200], "río", "渡し船", "🐕", "\n\n", "   ", "<end>"]


@pytest.fixture(scope="module", params=["ByteLevelBPETokenizer", "SentencePieceBPETokenizer"])
def tokenizer(request):
    core = getattr(tokenizers, request.param)()
    core.train_from_iterator([STORY], 600, special_tokens=["<unk>", "<end>"], show_progress=False)
    core.post_processor = tokenizers.processors.TemplateProcessing(
        "<end> $A <end> <end>", special_tokens=[("<end>", 1)]
    )
    return PreTrainedTokenizerFast(tokenizer_object=core._tokenizer)


@given(st.lists(st.sampled_from(WORDS), min_size=40, max_size=200), st.booleans())
def test_pieces_give_the_tokens_of_the_whole(tokenizer, words, special):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tokenizing, "PIECE", 37)
        patch.setattr(tokenizing, "OVERLAP", 60)
        pieces = list(tokenizing.encode_in_pieces(tokenizer, text := " ".join(words), special))
    whole = tokenizer.encode(text, add_special_tokens=special)
    assert len(pieces) > 3 and [token for piece in pieces for token in piece] == whole
