"""Texts to ids and back: long texts in pieces, cached histories, and streamed replies."""

import numpy as np
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import PreTrainedTokenizerFast

from sh_compile.generation import ReplyFactory, Request, SamplingParams, Tokenizer, pieces
from sh_compile.generation.sampler import Sample
from sh_compile.integrations.tokenizing import TransformersTokenizer
from sh_compile.runtime import Device
from . import scripted, vocabularies
from .vocabularies import STORY

WORDS = [*STORY.split()[:200], "río", "渡し船", "🐕", "\n\n", "   ", "<end>"]
RUNS = st.builds(str.__mul__, st.sampled_from(" -a\n🐕"), st.integers(100, 900))


@pytest.fixture(scope="module", params=vocabularies.KINDS)
def theirs(request):
    core = vocabularies.build(request.param, ["<end>"], ["<|user|>"])
    core.post_processor = tokenizers.processors.Sequence(
        [
            tokenizers.processors.ByteLevel(trim_offsets=request.param == "byte-level"),
            tokenizers.processors.TemplateProcessing(
                "<end> $A <end> <end>", special_tokens=[("<end>", core.token_to_id("<end>"))]
            ),
        ]
    )
    return PreTrainedTokenizerFast(tokenizer_object=core)


@pytest.fixture(scope="module")
def ours(theirs, tmp_path_factory):
    """From a file that asks for truncation, which transformers does not heed either."""
    theirs.backend_tokenizer.enable_truncation(5)
    theirs.save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
    return Tokenizer.read(folder)


def in_letters(tokenizer, text):
    """Return ids for an ASCII text with one token for each character, as no tokenizer would."""
    names = {" ": ["\u2581", "Ġ"], "\n": ["Ċ"]}
    ids = []
    for character in text:
        known = [*names.get(character, []), character, f"<0x{ord(character):02X}>"]
        ids.append(next(x for x in map(tokenizer.core.token_to_id, known) if x is not None))
    return ids


@settings(max_examples=12)
@given(
    st.lists(st.sampled_from(WORDS) | RUNS, min_size=10, max_size=20),
    st.booleans(),
    st.integers(201, 240),
)
def test_pieces_give_the_tokens_of_the_whole(theirs, ours, words, special, piece):
    text = " ".join([*words, STORY[:900]])
    counts = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pieces, "PIECE", piece)
        patch.setattr(pieces, "CONTEXT", 200)
        both = ours, TransformersTokenizer(theirs)
        found = [tokenizer.encode(text, special, counts.append) for tokenizer in both]
    assert len(counts) > 6 and found == [theirs.encode(text, add_special_tokens=special)] * 2


@pytest.mark.parametrize("character", " -")
@pytest.mark.parametrize("length", [3001, 2 * pieces.PIECE + 1])
def test_a_run_across_a_border_keeps_its_ids_and_no_window_grows(ours, character, length):
    text = (STORY * 9)[: pieces.PIECE - 1503] + character * length + STORY[:2000]
    windows = []

    def tokenize(window):
        windows.append(len(window))
        encoding = ours.core.encode(window, add_special_tokens=False)
        return pieces.Window(encoding.ids, [end for _, end in encoding.offsets])

    ids = [token for piece in pieces.encode_in_pieces(text, tokenize) for token in piece]
    assert ids == ours.core.encode(text, add_special_tokens=False).ids
    assert max(windows) < pieces.PIECE + 3 * pieces.CONTEXT


@pytest.mark.parametrize("written", ["the ferry", "the fer", "the ferry "])
def test_a_history_keeps_the_ids_that_the_model_wrote(ours, written):
    whole = ours.encode("So<end> the ferry crossed<end>", special=False)
    opening = whole[: whole.index(ours.core.token_to_id("<end>")) + 1]
    spaces = ours.decode(whole, special=True).partition("<end>")[2].partition("the")[0]
    history = opening + in_letters(ours, spaces + written)
    extended = ours.retokenize(whole, history)
    assert extended[: len(history)] == history != whole[: len(history)]
    assert ours.decode(extended, special=True) == ours.decode(whole, special=True)
    other = ours.encode("a boat", special=False)
    assert ours.retokenize(other, history) == other


@pytest.mark.parametrize("token", ["<end>", "<|user|>"])
def test_a_history_cannot_turn_text_into_a_control_token_or_back(ours, token):
    as_text = in_letters(ours, f"a{token}b")
    as_token = [as_text[0], ours.core.token_to_id(token), as_text[-1]]
    assert ours.decode(as_text, special=True) == ours.decode(as_token, special=True)
    for ids, history in ((as_text, as_token), (as_token, as_text)):
        for length in range(2, len(history) + 1):
            assert ours.retokenize(ids, history[:length]) == ids

    # What follows a history is tokenized anew, and must stay text there too.
    history = in_letters(ours, "x the")
    ids = ours.encode("x the", special=False) + as_text
    extended = ours.retokenize(ids, history)
    assert extended[: len(history)] == history and as_token[1] not in extended


def streamed(tokenizer, ids, prompt=(), **settings):
    params = SamplingParams(max_new_tokens=len(ids), **settings)
    request = Request(0, np.array(prompt, np.int64), {0: params})
    reply = ReplyFactory(scripted.VOCAB, Device(), tokenizer).start(request, 0, 0)
    outputs = []
    while not reply.is_finished:
        outputs.append(reply.append(Sample(ids[len(outputs)], [])))
    return outputs


def some_ids(tokenizer):
    """Draw any ids for a byte-level tokenizer, and whole characters' for SentencePiece."""
    size = tokenizer.core.get_vocab_size()
    if tokenizer.core.token_to_id("<0x00>") is None:
        return st.lists(st.integers(0, size - 1), min_size=1, max_size=30)
    characters = [tokenizer.encode(f"a{x}", special=False)[1:] for x in "í渡🐕\n "]
    runs = st.sampled_from(characters) | st.integers(257, size - 1).map(lambda token: [token])
    return st.lists(runs, min_size=1, max_size=20).map(lambda runs: [t for x in runs for t in x])


@settings(max_examples=100)
@given(st.data())
def test_streamed_text_is_the_whole_text_up_to_a_stop_string(ours, data):
    ids = data.draw(some_ids(ours))
    whole = ours.decode(ids)
    cuts = data.draw(st.lists(st.tuples(st.integers(0, len(whole)), st.integers(1, 6)), max_size=2))
    stops = [s for a, n in cuts if (s := whole[a : a + n]) and "\ufffd" not in s] + ["never said"]
    # A near miss is held back, and must come out once the text departs from it.
    stops = [stop + data.draw(st.sampled_from(["", "", "e", "🐕"])) for stop in stops]
    stops = [stop for stop in stops if stop not in "<end>"]
    outputs = streamed(ours, ids, stop_strings=stops)
    written = ours.decode(ids[: len(outputs)])
    end = min((written.index(stop) for stop in stops if stop in written), default=None)
    assert "".join(output.text for output in outputs) == written[:end]
    assert outputs[-1].finish_reason == ("length" if end is None else "stop_string")
    assert end is not None or not any(stop in whole for stop in stops)


@settings(max_examples=100)
@given(st.lists(st.sampled_from(WORDS[-12:]), max_size=5), st.data())
def test_a_completion_is_what_its_tokens_add_to_the_prompts_text(ours, words, data):
    prompt = ours.encode(" ".join(words))
    ids = data.draw(some_ids(ours))
    text = "".join(output.text for output in streamed(ours, ids, prompt))
    assert ours.decode(prompt) + text == ours.decode(prompt + ids)


def test_an_invalid_byte_spoils_no_character_beside_it(ours):
    dog = ours.encode("a🐕", special=False)[1:]
    outputs = streamed(ours, dog + dog[:2], prompt=ours.encode("a", special=False) + dog[:1])
    assert "".join(output.text for output in outputs).rstrip("\ufffd") == "🐕"
    assert b"".join(map(ours.token_bytes, dog)) == "🐕".encode()


@pytest.mark.parametrize(
    ("stop", "expected"),
    [("<end>", "ab"), ("b<end>c", "a"), ("bc", "a"), ("nd>", "ab"), ("<end>x", "abcd")],
)
def test_a_stop_string_may_hold_or_span_a_special_token(ours, stop, expected):
    ids = [*in_letters(ours, "ab"), ours.core.token_to_id("<end>"), *in_letters(ours, "cd")]
    outputs = streamed(ours, ids, stop_strings=stop)
    assert "".join(output.text for output in outputs) == expected
    assert outputs[-1].finish_reason == ("length" if expected == "abcd" else "stop_string")


@pytest.mark.parametrize("text", [" Paris", "    return"])
def test_a_session_keeps_the_spaces_that_begin_a_completion(monkeypatch, text):
    tokenizer = scripted.tokenizer("sentencepiece")
    prompt = "The capital is"
    reply = tokenizer.encode(prompt + text)[len(tokenizer.encode(prompt)) :]
    session = scripted.session(scripted.model(monkeypatch, tokenizer, reply))
    assert session.generate(prompt, len(reply)) == text
    assert session.generate(prompt, 50, stop_strings=text).ids == reply
    assert session.generate([{"role": "user", "content": prompt}], len(reply)) == text[1:]

    cache = session.new_cache()
    history = prompt + session.generate(prompt, len(reply), cache=cache)
    session.engine.runner.steps.clear()
    session.generate(history, 1, cache=cache)
    assert session.engine.runner.steps == [[1]]


def test_a_reply_ends_at_the_tokenizers_eos_and_at_the_configs(monkeypatch):
    tokenizer = scripted.tokenizer("byte-level")
    reply = tokenizer.encode("a</s>b<|im_end|>c")
    model = scripted.model(monkeypatch, tokenizer, reply, eos_token_id=reply[3])
    assert set(model.default_params().eos_token_id) == {reply[1], reply[3]}
    session = scripted.session(model)
    assert (session.generate("x", 5), session.generate("x", 5, eos_token_id=None)) == ("a", "abc")
