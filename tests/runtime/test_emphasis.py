"""The bias of the spans that recall finds among like rows."""

from pathlib import Path

import pytest
import torch

import sh_compile
from sh_compile.runtime.recall import emphasis
from ..copier import POSITIONS, words
from ..promises import assert_close
from .test_recall import is_back, written
from .test_retrieval_heads import SHAPES, after_prompt, model

STORED = Path(__file__).parents[1] / "stored"
ROWS = 18
# A row is the same few words, a key of its own, a word that all rows have, and a value.
COMMON, COLON = words()[:14], words()[14:15]
KEYS = words()[100 : 100 + 6 * ROWS].reshape(ROWS, 6)
VALUES = words()[300 : 300 + ROWS]
TABLE = torch.cat([COMMON.expand(ROWS, -1), KEYS, COLON.expand(ROWS, -1), VALUES[:, None]], 1)
PROSE = words()[400:]


def asking_for(row):
    return torch.cat([TABLE.flatten(), KEYS[row], COLON])


def logits_of_right_values(lm):
    """The copier looks at the last word alone, so it mixes the values of all rows."""
    each = [written(lm, asking_for(row)[None], 1).flatten()[VALUES[row]] for row in range(8)]
    return torch.stack(each)


def assert_slots_have_the_spans_biases(cache):
    spans = cache.sequences[0].recalled
    expected = torch.tensor([span.bias for span in spans])
    expected = expected.repeat_interleave(cache.layout.recall.span)
    assert expected.max() > 0
    for head in torch.as_tensor(cache.state["g0_bias"])[0]:
        assert torch.equal(head[4 : 4 + len(expected)], expected)


@pytest.fixture(autouse=True)
def sure_without_punctuation(monkeypatch):
    """The copier has no tokenizer, so no question mark raises its questions' scores."""
    monkeypatch.setattr(emphasis, "SURE_SCORE", 5)


def test_the_reply_leans_to_the_row_that_the_search_found(monkeypatch):
    biased = logits_of_right_values(model())
    monkeypatch.setattr(emphasis, "LARGEST_BIAS", 0)
    assert (biased > logits_of_right_values(model()) + 1).all()


def test_an_export_does_the_same():
    exported = sh_compile.load(STORED / "index" / "export")
    # The rows have equal keys, between which the back ends' merges may choose differently.
    assert_close(logits_of_right_values(exported), logits_of_right_values(model()), 2e-2)


def test_prose_gets_no_bias():
    spans = after_prompt(model(), *SHAPES["last"]).sequences[0].recalled
    assert spans and not any(span.bias for span in spans)


def test_a_request_for_no_row_gives_no_bias(monkeypatch):
    monkeypatch.undo()
    cache = model()(TABLE.flatten()[None]).cache
    model().recall(cache, torch.cat([PROSE[:8], COMMON[:2]])[None])
    assert not any(span.bias for span in cache.sequences[0].recalled)
    model().recall(cache, KEYS[3][None])
    assert_slots_have_the_spans_biases(cache)


def test_a_policy_without_biases_still_gets_the_span():
    start = 3 * TABLE.shape[1] + len(COMMON)
    assert is_back(after_prompt(model(policy="window"), asking_for(3)), start, start + 8)


def test_biases_outlast_eviction_saving_and_a_restart(tmp_path):
    lm = model()
    cache = after_prompt(lm, asking_for(3))
    spans = cache.sequences[0].recalled
    lm(PROSE[None, :80], cache=cache)
    assert_slots_have_the_spans_biases(cache)
    cache.save(tmp_path / "cache")
    cache = lm.load_cache(tmp_path / "cache")
    lm(PROSE[None, :POSITIONS], cache=cache)
    assert cache.sequences[0].skipped and cache.sequences[0].recalled == spans
    assert_slots_have_the_spans_biases(cache)


def test_a_stored_cache_has_its_biases():
    lm = sh_compile.load(STORED / "index" / "model")
    cache = lm.load_cache(STORED / "cache-5.safetensors")
    assert_slots_have_the_spans_biases(cache)
    assert lm(COLON[None], cache=cache).logits[0, -1].argmax() == VALUES[3]
