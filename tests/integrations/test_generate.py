"""``generate`` as a drop-in, on both back ends."""

import copy
import logging
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor
from logging.handlers import BufferingHandler

import pytest
import torch
import transformers

import sh_compile
from .. import models
from ..drafting import FreeSteps
from ..promises import MAX_KL, mean_kl, random_ids

BUDGET = 32
PLAIN = {"pad_token_id": 0, "eos_token_id": None}


@pytest.fixture(scope="module")
def model(folder_model):
    return models.pretrained(folder_model)


@pytest.fixture(scope="module", params=["torch", "onnx"])
def lm(request, model, tmp_path_factory):
    lm = sh_compile.transform(model, BUDGET, backend="eager", recall=False)
    if request.param == "onnx":
        sh_compile.export_onnx(lm, folder := tmp_path_factory.mktemp("export"))
        return sh_compile.load_onnx(folder)
    return lm


def generate(lm, tokens, count=10, **options):
    torch.manual_seed(1)
    options = {"attention_mask": torch.ones_like(tokens), **PLAIN, **options}
    return lm.generate(tokens, max_new_tokens=count, **options)


def padded(rows, side, width):
    tokens = torch.zeros(len(rows), width, dtype=torch.int64)
    for row, real in zip(tokens, rows, strict=True):
        row[slice(width - len(real), None) if side == "left" else slice(len(real))] = real
    return tokens, (tokens != 0).long()


class EvenOnly(transformers.LogitsProcessor):
    def __call__(self, input_ids, scores):
        return scores.masked_fill(torch.arange(scores.shape[1]) % 2 == 1, -torch.inf)


class AtTwelve(transformers.StoppingCriteria):
    def __call__(self, input_ids, scores, **kwargs):
        return torch.full((len(input_ids),), input_ids.shape[1] >= 12)


MODES = {
    "greedy": {},
    "sampling": {"do_sample": True, "temperature": 0.8, "top_k": 20, "top_p": 0.9},
    "several samples": {"do_sample": True, "num_return_sequences": 3},
    "beams": {"num_beams": 3, "num_return_sequences": 2},
    "sampled beams": {"num_beams": 2, "do_sample": True},
    "penalties": {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
    "processor": {"logits_processor": [EvenOnly()]},
    "stopping criterion": {"stopping_criteria": [AtTwelve()]},
    "end tokens": {"eos_token_id": list(range(1, 60))},
}


@pytest.mark.parametrize("mode", MODES)
def test_under_the_budget_the_tokens_are_the_originals(model, lm, mode):
    tokens, mask = padded([random_ids(9), random_ids(4, seed=1)], "left", 9)
    options = {"attention_mask": mask, **MODES[mode]}
    assert torch.equal(generate(lm, tokens, **options), generate(model, tokens, **options))


def test_stop_strings(model, lm):
    tokenizer = models.byte_tokenizer()
    tokens = random_ids(1, 5)
    letters = tokenizer.encode("abcdefgh")
    options = {"suppress_tokens": [i for i in range(257) if i not in letters]}
    stop = tokenizer.decode(generate(model, tokens, **options)[0, 7:9])
    options |= {"stop_strings": [stop], "tokenizer": tokenizer}
    output = generate(lm, tokens, **options)
    assert output.shape[1] <= 9 and torch.equal(output, generate(model, tokens, **options))


def test_a_dictionary_has_the_scores_and_the_cache(model, lm):
    options = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    ours, theirs = (generate(m, random_ids(2, 6), **options) for m in (lm, model))
    torch.testing.assert_close(ours.logits, theirs.logits, atol=1e-4, rtol=0)
    torch.testing.assert_close(ours.scores, theirs.scores, atol=1e-4, rtol=0)
    assert ours.past_key_values.seen == [15, 15]


def test_the_models_generation_config_applies(model):
    model = copy.deepcopy(model)
    model.generation_config.update(max_new_tokens=7, repetition_penalty=3.0, num_beams=2)
    lm = sh_compile.transform(model, BUDGET, backend="eager")
    tokens = random_ids(1, 5)
    assert torch.equal(lm.generate(tokens), model.generate(tokens))


def test_a_streamer_gets_each_token(lm):
    class Collector(list):
        put = list.append

        def end(self):
            self.append(torch.tensor([-1]))

    output = generate(lm, random_ids(1, 50), streamer=(streamer := Collector()))
    assert torch.cat([x.flatten() for x in streamer]).tolist() == [*output[0].tolist(), -1]


def test_a_pipeline_gives_the_same_text_and_no_warning_of_ours(model, lm, monkeypatch):
    def run(m):
        log = BufferingHandler(1000)
        monkeypatch.setattr(logging.getLogger("transformers"), "handlers", [log])
        with warnings.catch_warnings(action="error"):
            pipe = transformers.pipeline("text-generation", m, tokenizer=models.byte_tokenizer())
            text = pipe("Hello", max_new_tokens=8, do_sample=False)
        return text, {record.getMessage() for record in log.buffer}

    expected, theirs = run(model)
    actual, ours = run(lm)
    assert actual == expected
    assert ours <= theirs


@pytest.mark.parametrize("side", ["left", "right"])
def test_padded_rows_equal_their_solo_runs(lm, side):
    rows = [random_ids(n, seed=n) for n in (110, 104, 70, 33, 1)]
    tokens, mask = padded(rows, side, 110)
    options = {"return_dict_in_generate": True, "output_logits": True}
    batch = generate(lm, tokens, 40, attention_mask=mask, **options)
    for row, real in enumerate(rows):
        solo = generate(lm, real[None], 40, **options)
        assert torch.equal(batch.sequences[row, -40:], solo.sequences[0, -40:])
        assert mean_kl(torch.stack(batch.logits)[:, row], torch.cat(solo.logits)) <= MAX_KL


def test_a_row_that_has_finished_writes_nothing_more(lm):
    tokens = random_ids(2, 50)
    free = generate(lm, tokens, 20)[:, 50:].tolist()
    stop = next(i for i, token in enumerate(free[0]) if token not in free[1])
    cache = lm.new_cache(2)
    solo = lm.new_cache()
    output = generate(lm, tokens, 20, eos_token_id=free[0][stop], cache=cache)
    generate(lm, tokens[:1], 20, eos_token_id=free[0][stop], cache=solo)
    assert output[1, 50:].tolist() == free[1]
    assert cache.seen == [50 + stop, 69]
    assert torch.equal(cache.positions(1)[:1], solo.positions(1))


def test_each_beam_scores_as_its_own_sequence_does_past_the_budget(lm):
    options = {"num_beams": 4, "num_return_sequences": 4, "length_penalty": 0.0}
    options |= {"return_dict_in_generate": True, "output_scores": True}
    output = generate(lm, random_ids(1, 45), 40, **options)
    log_p = lm(output.sequences).logits.log_softmax(-1)[:, 44:-1]
    scores = log_p.gather(2, output.sequences[:, 45:, None]).sum((1, 2))
    torch.testing.assert_close(output.sequences_scores, scores, atol=1e-2, rtol=0)


@pytest.mark.parametrize(
    "options",
    [
        {"output_attentions": True},
        {"output_hidden_states": True},
        {"prompt_lookup_num_tokens": -1},
        {"assistant_model": object()},
        {"use_cache": False},
        {"cache_implementation": "static"},
        {"pixel_values": torch.zeros(1, 3, 8, 8)},
        {"no_such_setting": 1},
    ],
    ids=lambda options: next(iter(options)),
)
def test_what_cannot_work_is_refused_by_name(lm, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        generate(lm, random_ids(1, 4), **options)


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "repetition_penalty": 1.2}], ids=str)
def test_prompt_lookup_changes_no_token_and_leaves_the_cache_whole(lm, options, monkeypatch):
    monkeypatch.setattr(lm.engine, "step_costs", FreeSteps(is_timed=False))
    widths = []
    step = lm.engine.runner.step
    monkeypatch.setattr(
        lm.engine.runner, "step", lambda x, state: widths.append(len(x.pick)) or step(x, state)
    )
    options = options | {"suppress_tokens": list(range(3, 257)), "output_logits": True}
    options |= {"return_dict_in_generate": True}
    prompt = torch.tensor([[1, 2, 2, 1]])
    plain = generate(lm, prompt, 28, **options)
    widths.clear()
    ours = generate(lm, prompt, 28, prompt_lookup_num_tokens=2, **options)
    assert len(widths) < 28 and max(widths) == 3
    assert torch.equal(ours.sequences, plain.sequences)
    torch.testing.assert_close(torch.stack(ours.logits), torch.stack(plain.logits))
    caches = [next(x for x in out.values() if hasattr(x, "sequences")) for out in (ours, plain)]
    assert caches[0].clone().sequences == caches[1].sequences


def test_to_stays_put_or_is_refused(lm):
    assert lm.to("cpu") is lm.to(torch.float32) is lm.eval() is lm
    for move in (lm.half, lambda: lm.to("meta"), lambda: lm.to(torch.bfloat16)):
        with pytest.raises(ValueError, match="cannot move"):
            move()


@pytest.mark.parametrize("options", [{}, MODES["beams"], MODES["several samples"]])
def test_a_conversation_carries_on_like_a_fresh_run(lm, options):
    cache = lm.new_cache()
    history = torch.cat([generate(lm, random_ids(1, 60), cache=cache), random_ids(1, 9)], 1)
    carried = generate(lm, history, past_key_values=cache, **options)
    assert torch.equal(carried, generate(lm, history, **options))


def test_a_padded_batch_holds_a_conversation(lm):
    cache = lm.new_cache(2)
    first, mask = padded([random_ids(50), random_ids(20)], "left", 50)
    second, more = padded([random_ids(3), random_ids(11)], "left", 11)
    history = torch.cat([generate(lm, first, attention_mask=mask, cache=cache), second], 1)
    mask = torch.cat([mask, mask.new_ones(2, 10), more], 1)
    output = generate(lm, history, attention_mask=mask, cache=cache)
    for row in range(2):
        solo = generate(lm, history[row, mask[row].bool()][None])
        assert torch.equal(output[row, -10:], solo[0, -10:])


def test_a_history_that_departs_from_the_cache_gives_what_a_fresh_run_gives(lm):
    tokens = random_ids(1, 61)
    cache = lm(tokens[:, :60]).cache
    edited = tokens.clone()
    edited[0, 30] += 1
    for history in (tokens[:, :40], tokens[:, 60:], edited, tokens):
        assert torch.equal(generate(lm, history, cache=cache), generate(lm, history))


def test_prefill_once_and_ask_many_questions(lm):
    document = random_ids(1, 100)
    cache = lm(document, logits_to_keep=1).cache
    for seed, copied in enumerate([cache.clone(), copy.deepcopy(cache), cache]):
        history = torch.cat([document, random_ids(1, 6, seed=seed)], 1)
        assert torch.equal(generate(lm, history, cache=copied), generate(lm, history))


def test_calls_leave_nothing_behind(lm):
    prompts = [random_ids(1, 70, seed=seed) for seed in range(2)]
    fresh = [lm(prompt).logits for prompt in prompts]
    assert torch.equal(lm(prompts[0]).logits, fresh[0])

    def steps(prompt):
        cache = lm.new_cache()
        return (lm(token, cache=cache).logits for token in prompt.split(1, 1))

    interleaved = zip(*zip(*map(steps, prompts), strict=True), strict=True)
    for logits, expected in zip(interleaved, fresh, strict=True):
        assert mean_kl(torch.cat(logits, 1), expected) <= 1e-6


def test_threads_with_a_cache_each(lm):
    prompts = [random_ids(1, 60, seed=seed) for seed in range(4)]
    with ThreadPoolExecutor(2) as pool:
        threaded = list(pool.map(lambda p: generate(lm, p, 40, cache=lm.new_cache()), prompts))
    assert all(map(torch.equal, threaded, (generate(lm, prompt, 40) for prompt in prompts)))


@pytest.mark.parametrize("left", [0, 3])
def test_a_reply_may_hold_the_pad_id_without_a_mask(lm, left):
    options = {"pad_token_id": 0, "eos_token_id": None, "max_new_tokens": 5}
    prompt = torch.cat([torch.zeros(1, left, dtype=torch.int64), random_ids(1, 4)], 1)
    prompt[0, -2], cache = 0, lm.new_cache()  # which is taken for padding
    history = lm.generate(prompt, cache=cache, sequence_bias=[[[0], 99.0]], **options)
    assert not history[0, -5:].any()
    history = torch.cat([history, random_ids(1, 3)], 1)
    mask = torch.cat([prompt != 0, torch.ones(1, 8, dtype=torch.bool)], 1)
    expected = lm.generate(history, attention_mask=mask, **options)
    assert torch.equal(lm.generate(history, cache=cache, **options), expected)


def test_a_generous_length_is_refused_only_if_it_is_certain_or_reached():
    lm = models.transformed("nano")
    tokens = random_ids(1, 500)
    first = int(lm(tokens).logits[0, -1].argmax())
    options = {"max_new_tokens": 10_000, "pad_token_id": 0}
    assert lm.generate(tokens, eos_token_id=first, **options).shape == (1, 501)
    for ends, seen in ((None, 0), (1, 512)):
        cache = lm.new_cache()
        with pytest.raises(ValueError, match="position limit is 512"):
            lm.generate(tokens, cache=cache, eos_token_id=ends, suppress_tokens=[1], **options)
        assert cache.seen == [seen]


def test_torch_compile_does_no_harm(lm):
    tokens = random_ids(2, 50)
    compiled = torch.compile(lm)
    assert torch.equal(compiled(tokens).logits, lm(tokens).logits)
    assert torch.equal(generate(compiled, tokens), generate(lm, tokens))


def test_pickling_says_what_to_use(lm):
    with pytest.raises(TypeError, match="use save_pretrained or export_onnx"):
        pickle.dumps(lm)
    with pytest.raises(TypeError, match="Threads may share it"):
        copy.deepcopy(lm)
    assert copy.copy(lm).engine is lm.engine
