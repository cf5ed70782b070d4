from pathlib import Path

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from transformers import PreTrainedTokenizerFast

from sh_compile.generation import ReplyFactory, Request, SamplingParams, Tokenizer
from sh_compile.generation import tokenizer as tokenizing
from sh_compile.generation.sampler import Sample
from sh_compile.integrations.tokenizing import TransformersTokenizer
from sh_compile.runtime import Device
from ..models import byte_tokenizer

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


@pytest.fixture(scope="module")
def ours(tokenizer, tmp_path_factory):
    """From a file that asks for truncation, which transformers does not heed either."""
    tokenizer.backend_tokenizer.enable_truncation(5)
    tokenizer.save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
    return Tokenizer.read(folder)


@given(st.lists(st.sampled_from(WORDS), min_size=40, max_size=200), st.booleans())
def test_pieces_give_the_tokens_of_the_whole(tokenizer, ours, words, special):
    text = " ".join(words)
    counts = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tokenizing, "PIECE", 37)
        patch.setattr("sh_compile.integrations.tokenizing.PIECE", 37)
        patch.setattr(tokenizing, "OVERLAP", 60)
        found = [
            t.encode(text, special, counts.append) for t in (ours, TransformersTokenizer(tokenizer))
        ]
    assert len(counts) > 6 and found == [tokenizer.encode(text, add_special_tokens=special)] * 2


def test_a_history_keeps_the_ids_that_the_model_wrote(ours):
    whole = ours.encode("the ferry", special=False)
    letters = [ours.core.token_to_id(c) for t in whole for c in ours.core.id_to_token(t)]
    extended = ours.retokenize(ours.encode("the ferry crossed", special=False), letters)
    assert extended[: len(letters)] == letters != whole
    assert ours.decode(extended) == "the ferry crossed"
    other = ours.encode("a boat", special=False)
    assert ours.retokenize(other, letters) == other


@given(st.lists(st.integers(0, 500), min_size=1, max_size=30), st.data())
def test_streamed_text_is_the_whole_text_up_to_a_stop_string(ours, ids, data):
    whole = ours.decode(ids)
    cuts = data.draw(st.lists(st.tuples(st.integers(0, len(whole)), st.integers(1, 6)), max_size=2))
    stops = [s for a, n in cuts if (s := whole[a : a + n]) and "\ufffd" not in s] + ["never said"]
    settings = SamplingParams(max_new_tokens=len(ids), stop_strings=stops)
    reply = ReplyFactory(600, Device(), ours).start(Request(0, np.array([0]), {0: settings}), 0, 0)
    outputs = []
    while not reply.is_finished:
        outputs.append(reply.append(Sample(ids[len(outputs)], [])))
    written = ours.decode(ids[: len(outputs)])
    end = min((written.index(stop) for stop in stops if stop in written), default=None)
    assert "".join(output.text for output in outputs) == written[:end]
    assert outputs[-1].finish_reason == ("length" if end is None else "stop_string")
    assert end is not None or not any(stop in whole for stop in stops)


TEMPLATE = """{{ eos_token }}
{% for m in messages %}
    {% if m.role == 'tool' %}{{ raise_exception('no tools') }}{% elif not m.content %}{% continue %}
    {% endif %}
    {% generation %}{{ m | tojson }}{% endgeneration %}
{% endfor %}
{% if add_generation_prompt and tools is none %}{{ strftime_now('%Y') | length }}{% endif %}"""


def test_a_template_writes_what_it_does_in_transformers(tmp_path):
    theirs = byte_tokenizer()
    theirs.chat_template = TEMPLATE
    theirs.save_pretrained(tmp_path)
    messages = [{"role": "user", "content": text} for text in ("<río>", "", "'b'")]
    assert Tokenizer.read(tmp_path).render(messages) == TransformersTokenizer(theirs).render(
        messages
    )
    with pytest.raises(ValueError, match="no tools"):
        Tokenizer.read(tmp_path).render([{"role": "tool", "content": ""}])
    (tmp_path / "chat_template.jinja").write_text("{{ messages.__class__.__mro__ }}")
    with pytest.raises(ValueError, match="unsafe"):
        Tokenizer.read(tmp_path).render(messages)
