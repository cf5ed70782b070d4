"""Inputs other than ids, and outputs other than logits, against the original model."""

import functools

import pytest
import torch

import sh_compile
from sh_compile.compiler import CompileOptions, analyse
from sh_compile.integrations.factory import build_model
from .. import vision
from ..models import original, transformed
from ..promises import MAX_KL, assert_close, mean_kl, random_ids

GREEDY = {"max_new_tokens": 8, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
SEEING = "llava", "smolvlm", "qwen2_5_vl"


@functools.cache
def program(name):
    return analyse(vision.build(name))


def seeing(name, budget=64, **settings):
    return build_model(
        program(name), CompileOptions.checked(budget, **{"backend": "eager"} | settings)
    )


def embeddings(*shape):
    return torch.randn(*shape, 64, generator=torch.Generator().manual_seed(0)) / 4


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_embeddings_give_the_originals_logits_on_both_back_ends(name, export_of, tmp_path):
    model = original(name)
    given = embeddings(2, 15)
    tokens = random_ids(2, 5)
    joined = torch.cat([given, model.get_input_embeddings()(tokens)], 1)
    export_of(name, tmp_path)
    lm = transformed(name)
    for either in (lm, sh_compile.load_onnx(tmp_path)):
        first = either(inputs_embeds=given)
        logits = torch.cat([first.logits, either(tokens, cache=first.cache).logits], 1)
        assert_close(logits, model(inputs_embeds=joined).logits)


@pytest.mark.parametrize("settings", [{}, {"weight_bits": 8}])
def test_embeddings_of_ids_are_those_ids_past_the_budget(settings):
    lm = transformed("llama", policy="window", **settings)
    tokens = random_ids(2, 70)
    vectors = original("llama").get_input_embeddings()(tokens)
    assert mean_kl(lm(inputs_embeds=vectors).logits, lm(tokens).logits) <= MAX_KL


@pytest.mark.parametrize("beams", [1, 2])
def test_generate_from_embeddings(beams):
    mask = (torch.arange(9) >= torch.tensor([[0], [3]])).long()
    given = {"inputs_embeds": embeddings(2, 9), "attention_mask": mask, "num_beams": beams}
    assert torch.equal(
        *(m.generate(**given, **GREEDY) for m in (transformed("llama"), original("llama")))
    )


@pytest.mark.parametrize(
    ("name", "settings", "given", "message"),
    [
        ("llama", {}, {"input_ids": random_ids(1, 4)}, "input_ids would be ignored"),
        ("llama", {}, {"inputs_embeds": torch.ones(1, 4, 7)}, r"\[batch, tokens, 64\]"),
        ("nano", {}, {}, "needs a transformers model"),
        ("roberta", {}, {}, "only to embed them"),
    ],
)
def test_embeddings_that_cannot_be_used_are_named(name, settings, given, message):
    with pytest.raises(ValueError, match=message):
        transformed(name, **settings)(**{"inputs_embeds": embeddings(1, 4)} | given)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_the_last_hidden_states_are_the_originals(name):
    ours, expected = (
        model(random_ids(2, 20), output_hidden_states=True)
        for model in (transformed(name), original(name))
    )
    assert len(ours.hidden_states) == len(expected.hidden_states)
    assert_close(ours.hidden_states[-1], expected.hidden_states[-1])
    assert_close(ours.logits, expected.logits)


@pytest.mark.parametrize("name", SEEING)
def test_a_picture_gives_the_originals_logits_and_tokens(name):
    model = vision.build(name)
    lm = seeing(name)
    given = vision.inputs(name)
    shown = given["attention_mask"].bool()
    assert_close(lm(**given).logits[shown], model(**given).logits[shown])
    for beams in (1, 2):
        both = (m.generate(**given, **GREEDY, num_beams=beams) for m in (lm, model))
        assert torch.equal(*both)


def test_text_goes_on_after_a_picture_from_a_saved_cache(tmp_path):
    name = "qwen2_5_vl"
    given = vision.inputs("qwen2_5_vl", rows=1)
    first = {key: x[:, :24] if x.shape == (1, 27) else x for key, x in given.items()}
    (lm := seeing(name))(**first).cache.save(tmp_path / "cache")
    logits = lm(given["input_ids"][:, 24:], cache=lm.load_cache(tmp_path / "cache")).logits
    assert_close(logits, vision.build(name)(**given).logits[:, 24:])


def test_a_cache_tells_one_picture_from_another():
    cache = (lm := seeing("llava", 24)).new_cache(1)
    lm(**vision.inputs("llava", rows=1, after=0), cache=cache)
    going_on = vision.inputs("llava", rows=1, after=0) | {"attention_mask": None}
    going_on["input_ids"] = torch.cat([going_on["input_ids"], random_ids(1, 30)], 1)
    other = going_on | {"pixel_values": -going_on["pixel_values"]}
    options = GREEDY | {"output_logits": True, "return_dict_in_generate": True}
    for given in (other, going_on):
        continued, fresh = (lm.generate(**given, cache=x, **options) for x in (cache.clone(), None))
        assert_close(torch.stack(continued.logits), torch.stack(fresh.logits))
    assert cache.positions(0).shape[2] == 24


def test_the_towers_keep_none_of_the_decoders_layers():
    names = [name for name, _ in seeing("llava").input_encoder.model.named_parameters()]
    assert [name for name in names if "language_model" in name or "lm_head" in name] == [
        "model.language_model.embed_tokens.weight"
    ]


def test_attention_in_both_directions_within_a_picture_is_refused():
    with pytest.raises(ValueError, match="both directions"):
        seeing("gemma3")(**vision.inputs("gemma3"))


def test_an_input_that_would_be_ignored_is_named():
    lm = seeing("llava")
    given = vision.inputs("llava")
    with pytest.raises(ValueError, match="pixel_values_videos"):
        lm.generate(**given, pixel_values_videos=given["pixel_values"], **GREEDY)
    padded = {"input_ids": given["input_ids"] * given["attention_mask"], "attention_mask": None}
    with pytest.raises(ValueError, match="give attention_mask"):
        lm.generate(**given | padded, **GREEDY)
    with pytest.raises(ValueError, match="pixel_values"):
        transformed("llama")(**given)


@pytest.mark.slow
def test_a_picture_under_inductor():
    name = "qwen2_5_vl"
    given = vision.inputs("qwen2_5_vl", after=150)
    both = (
        m.generate(**given, **GREEDY)
        for m in (seeing(name, 200, backend="inductor"), vision.build(name))
    )
    assert torch.equal(*both)
