"""The sampler against transformers' logits processors."""

import numpy as np
import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st

from sh_compile.backends.torch.device import TorchDevice
from sh_compile.generation import Sampler, SamplingParams, unknown_defaults
from sh_compile.generation.logits_processors import processors_for
from sh_compile.generation.sampler import SamplingState
from sh_compile.runtime import Device

VOCAB = 300  # more than one block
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


class InTorch(TorchDevice):
    """Samples in torch, as a GPU does."""

    def for_sampling(self):
        return self


DEVICES = st.sampled_from([Device(), InTorch("cpu")])


def state_of(params, prompt=(0,), device=None, vocab=VOCAB, **options):
    processors = processors_for(params, np.array(prompt), vocab, device or Device())
    return SamplingState(params, processors, **options)


def choose(logits, state):
    return Sampler(Device()).sample(np.array([logits]), [state])[0].token


@settings(max_examples=100)
@given(st.lists(SETTINGS, min_size=1, max_size=3), st.lists(TOKENS, min_size=1), DEVICES)
def test_the_probabilities_are_those_of_transformers(rows, prompt, device):
    params = [SamplingParams(do_sample=True, eos_token_id=3, seed=0, **row) for row in rows]
    states = [state_of(each, prompt, device) for each in params]
    sampler = Sampler(device)
    histories = [[*prompt] for _ in rows]
    random = np.random.default_rng(prompt)
    for logits in 3 * random.standard_normal((5, len(rows), VOCAB), np.float32):
        weights = sampler.weigh(sampler.process(device.array(logits), states), params)
        samples = sampler.sample(device.array(logits), states)
        for row, history in enumerate(histories):
            theirs = processors(params[row], prompt)
            expected = theirs(torch.tensor([history]), torch.tensor(logits[row, None]))[0].softmax(
                0
            )
            found = torch.as_tensor(weights[row, :VOCAB] / weights[row].sum())
            torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-6)
            history.append(samples[row].token)
            assert expected[history[-1]] > 0


@given(st.lists(st.none() | st.integers(0, 999), min_size=1, max_size=5), DEVICES)
def test_a_seed_gives_numpys_own_choice_in_any_batch_and_a_greedy_row_the_largest(seeds, device):
    logits = np.random.default_rng(len(seeds)).standard_normal((len(seeds), 1000), np.float32)
    params = [SamplingParams(do_sample=seed is not None, top_k=0, seed=seed) for seed in seeds]
    samples = Sampler(device).sample(device.array(logits), list(map(SamplingState, params)))
    for seed, row, sample in zip(seeds, logits, samples, strict=True):
        p = torch.tensor(row).double().softmax(0).numpy()
        expected = row.argmax() if seed is None else np.random.default_rng(seed).choice(1000, p=p)
        assert sample.token == expected


@pytest.mark.parametrize("temperature", [1e-300, 1e300])
def test_an_extreme_temperature_still_keeps_to_the_top_k(temperature):
    state = state_of(SamplingParams(do_sample=True, temperature=temperature, top_k=2, seed=0))
    chosen = {choose([1.0, -np.inf, 3, 2], state) for _ in range(30)}
    assert chosen == ({2} if temperature < 1 else {2, 3})


@given(DEVICES, st.integers(0, 5))
def test_log_probabilities_are_the_models_own(device, count):
    logits = np.array([[0.5, 3, -1, 2]], np.float32)
    state = state_of(SamplingParams(logit_bias={2: 99}), device=device, num_logprobs=count)
    (sample,) = Sampler(device).sample(device.array(logits), [state])
    ids, values = zip(*sample.logprobs, strict=True)
    assert ids == (2, 1, 3, 0, 2)[: count + 1]
    assert values == pytest.approx(torch.tensor(logits[0]).log_softmax(0)[list(ids)].tolist())


def test_presence_and_frequency_count_the_reply_alone():
    state = state_of(SamplingParams(presence_penalty=0.5, frequency_penalty=0.25), [2], vocab=3)
    assert [choose(9 * np.eye(3)[token], state) for token in (0, 0, 1)] == [0, 0, 1]
    assert Sampler(Device()).process(np.zeros((1, 3)), [state]).tolist() == [[-1, -0.75, 0]]


@pytest.mark.parametrize("do_sample", [False, True])
def test_logits_that_are_not_numbers_give_no_token_in_their_row_alone(do_sample):
    logits = np.array([[0, np.nan], [-np.inf, -np.inf], [np.inf, 0], [-np.inf, 1]])
    states = [state_of(SamplingParams(do_sample=do_sample, top_p=0.9)) for _ in logits]
    assert [x.token for x in Sampler(Device()).sample(logits, states)] == [None, None, None, 1]


def test_defaults_come_from_the_config_and_a_sampling_setting_turns_sampling_on():
    base = SamplingParams.from_config({"temperature": 0.7, "eos_token_id": 2, "top_k": None})
    assert base.is_greedy and (base.eos_token_id, base.top_k) == ((2,), 50)
    assert not base.updated({"top_p": 0.9}).is_greedy and base.updated({"temperature": 0}).is_greedy
    assert base.updated({"eos_token_id": None}).eos_token_id == ()
    assert unknown_defaults({"forced_bos_token_id": 0}) == ["forced_bos_token_id"]
    config = {"num_beams": 1, "max_length": 50, "min_length": 0, "no_repeat_ngram_size": 1}
    assert unknown_defaults(config | {"typical_p": 0.5}) == ["no_repeat_ngram_size", "typical_p"]
