"""The sampler against transformers' logits processors."""

import numpy as np
import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st

from sh_compile.generation import Sampler, SamplingParams, unknown_defaults

VOCAB = 80
TOKENS = st.integers(1, VOCAB - 1)
SETTINGS = st.fixed_dictionaries(
    {},
    optional={
        "temperature": st.floats(0.2, 3),
        "top_k": st.integers(0, 100),
        "top_p": st.floats(0.01, 0.99),
        "min_p": st.floats(0.01, 0.9),
        "repetition_penalty": st.floats(0.5, 3),
        "logit_bias": st.dictionaries(TOKENS, st.floats(-5, 5), min_size=1),
        "suppress_tokens": st.lists(TOKENS, max_size=9),
        "min_new_tokens": st.integers(0, 4),
    },
)


def processors(s, prompt):
    bias = [[[token], value] for token, value in s.logit_bias.items()]
    return hf.LogitsProcessorList(
        [
            *([hf.SequenceBiasLogitsProcessor(bias)] if bias else []),
            hf.RepetitionPenaltyLogitsProcessor(float(s.repetition_penalty)),
            hf.MinNewTokensLengthLogitsProcessor(len(prompt), s.min_new_tokens, [3]),
            hf.SuppressTokensLogitsProcessor(s.suppress_tokens),
            hf.TemperatureLogitsWarper(float(s.temperature)),
            hf.TopKLogitsWarper(s.top_k or VOCAB),
            hf.TopPLogitsWarper(s.top_p),
            hf.MinPLogitsWarper(s.min_p),
        ]
    )


@settings(max_examples=150)
@given(SETTINGS, st.lists(TOKENS, min_size=1, max_size=20), st.integers(0, 999))
def test_the_probabilities_are_those_of_transformers(given_settings, prompt, seed):
    s = SamplingParams(do_sample=True, eos_token_id=3, seed=seed, **given_settings)
    sampler = Sampler(s, np.array(prompt), VOCAB)
    theirs = processors(s, prompt)
    ids = [*prompt]
    for logits in 3 * np.random.default_rng(seed).standard_normal((5, VOCAB), np.float32):
        expected = theirs(torch.tensor([ids]), torch.tensor(logits[None]))[0].softmax(0)
        found = torch.tensor(sampler.scores(logits)).softmax(0).float()
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-6)
        ids.append(sampler.choose(logits))
        assert expected[ids[-1]] > 0


def test_samples_follow_the_probabilities():
    wanted = np.array([0.5, 0.3, 0.15, 0.05])
    sampler = Sampler(SamplingParams(do_sample=True, seed=0), np.array([0]), 4)
    counts = np.bincount([sampler.choose(np.log(wanted)) for _ in range(4000)])
    np.testing.assert_allclose(counts / 4000, wanted, atol=0.025)


def test_presence_and_frequency_count_the_reply_alone():
    sampler = Sampler(
        SamplingParams(presence_penalty=0.5, frequency_penalty=0.25), np.array([2]), 3
    )
    assert [sampler.choose(9 * np.eye(3)[token]) for token in (0, 0, 1)] == [0, 0, 1]
    assert sampler.scores(np.zeros(3)).tolist() == [-1, -0.75, 0]


def test_logits_that_are_not_numbers_are_an_error():
    with pytest.raises(ValueError, match="not finite"):
        Sampler(SamplingParams(), np.array([0]), 2).choose(np.array([0, np.nan]))


def test_defaults_come_from_the_config_and_a_sampling_setting_turns_sampling_on():
    base = SamplingParams.from_config({"temperature": 0.7, "eos_token_id": 2, "top_k": None})
    assert base.is_greedy and (base.eos_token_id, base.top_k) == ((2,), 50)
    assert not base.but({"top_p": 0.9}).is_greedy and base.but({"temperature": 0}).is_greedy
    assert base.but({"eos_token_id": None}).eos_token_id == ()
    assert unknown_defaults({"forced_bos_token_id": 0}) == ["forced_bos_token_id"]
    config = {"num_beams": 1, "max_length": 50, "min_length": 0, "no_repeat_ngram_size": 1}
    assert unknown_defaults(config | {"typical_p": 0.5}) == ["no_repeat_ngram_size", "typical_p"]
