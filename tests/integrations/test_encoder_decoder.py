"""T5, BART and Whisper, tiny and random, against the original models."""

import functools

import pytest
import torch
import transformers

from sh_compile.compiler import CompileOptions, analyse
from sh_compile.integrations.factory import build_model
from ..drafting import always_drafting
from ..promises import MAX_KL, assert_close, mean_kl, random_ids

IDS = {"vocab_size": 64, "pad_token_id": 0, "eos_token_id": 2, "decoder_start_token_id": 1}
SIZES = {"d_model": 32, "init_std": 0.2, "bos_token_id": 1} | {
    f"{side}coder_{name}": size
    for side in ("en", "de")
    for name, size in {"layers": 2, "attention_heads": 2, "ffn_dim": 48}.items()
}
SPEECH = {"num_mel_bins": 8, "max_source_positions": 10, "begin_suppress_tokens": None}
CONFIGS = {
    "t5": {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 2},
    "bart": SIZES,
    "whisper": SIZES | SPEECH,
}
GREEDY = {"max_new_tokens": 12, "min_new_tokens": 12, "do_sample": False}


@functools.cache
def original(name, attention):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **IDS, **CONFIGS[name])
    kind = "AutoModelForSpeechSeq2Seq" if name == "whisper" else "AutoModelForSeq2SeqLM"
    return getattr(transformers, kind).from_config(config, attn_implementation=attention).eval()


@functools.cache
def program(name, attention):
    return analyse(original(name, attention))


def both(name, attention=None, budget=160, **settings):
    settings = CompileOptions.checked(budget, **{"backend": "eager"} | settings)
    return build_model(program(name, attention), settings), original(name, attention)


def inputs(name, seed=0):
    if name == "whisper":
        return {
            "input_features": torch.randn(2, 8, 20, generator=torch.Generator().manual_seed(seed))
        }
    mask = torch.arange(11) < torch.tensor([[11], [6]])
    return {"input_ids": random_ids(2, 11, seed=seed), "attention_mask": mask.long()}


@pytest.mark.parametrize(
    ("name", "attention"), [*((name, None) for name in CONFIGS), ("t5", "eager")]
)
def test_logits_and_tokens_are_the_originals(name, attention):
    lm, model = both(name, attention)
    given = inputs(name)
    tokens = random_ids(2, 150, seed=1)
    first = lm(**given, decoder_input_ids=tokens[:, :-1])
    last = lm(decoder_input_ids=tokens[:, -1:], cache=first.cache)
    expected = model(**given, decoder_input_ids=tokens).logits
    assert_close(torch.cat([first.logits, last.logits], 1), expected)
    for beams in (1, 3):
        assert torch.equal(*(m.generate(**given, **GREEDY, num_beams=beams) for m in (lm, model)))


def test_past_the_budget_a_row_depends_on_its_own_input_alone():
    lm, _ = both("t5", budget=24)
    given = inputs("t5")
    tokens = random_ids(2, 96)
    together = lm(**given, decoder_input_ids=tokens)
    alone = lm(given["input_ids"][1:, :6], decoder_input_ids=tokens[1:])
    assert mean_kl(together.logits[1:], alone.logits) <= MAX_KL
    assert together.cache.positions(0).shape[2] == 24
    encoder_kv = 6 * 2 * 2 * 16 * 4  # 2 layers, 16 wide
    assert alone.cache.nbytes == lm.new_cache().nbytes + encoder_kv + 96 * 4


def test_labels_give_the_originals_loss():
    assert_close(*(m(**inputs("bart"), labels=random_ids(2, 9)).loss for m in both("bart")))


def test_what_cannot_work_is_named(tmp_path):
    lm = both("bart")[0]
    tokens = random_ids(2, 3)
    cache = lm(**inputs("bart"), decoder_input_ids=tokens).cache
    for attempt, message in [
        (lambda: lm(decoder_input_ids=tokens), "needs input_ids"),
        (lambda: lm(**inputs("bart")), "needs decoder_input_ids"),
        (lambda: lm(**inputs("bart", 1), decoder_input_ids=tokens, cache=cache), "another input"),
        (lambda: lm.generate(**inputs("bart"), head_mask=tokens), "head_mask"),
        (lambda: lm(**inputs("bart"), labels=tokens, decoder_attention_mask=tokens < 0), "-100"),
        (lambda: cache.save(tmp_path / "cache"), "cannot be saved"),
        (lambda: both("bart", recall=True), "recall is for decoders"),
    ]:
        with pytest.raises(ValueError, match=message):
            attempt()


@pytest.mark.slow
def test_under_inductor():
    assert torch.equal(
        *(m.generate(**inputs("t5"), **GREEDY) for m in both("t5", backend="inductor"))
    )


def test_prompt_lookup_drafts_from_the_decoders_own_text():
    lm, model = both("bart")
    always_drafting(lm.engine)
    given = {"input_ids": random_ids(1, 11), "suppress_tokens": list(range(6, 64))} | GREEDY
    assert torch.equal(lm.generate(**given, prompt_lookup_num_tokens=3), model.generate(**given))
