"""Types that between them show every form. ``make sweep`` runs all the others."""

import pytest
import torch

import sh_compile
from sh_compile.ops.attention import BUDGETED_ATTENTION
from sh_compile.ops.slots import write_slots
from sh_compile.passes.ir.graphs import find
from . import media, tiny, zoo
from .models import original, transformed
from .promises import MAX_KL, assert_close, assert_recalls, assert_works, mean_kl, random_ids

FORMS = {
    "gemma2": "sliding window, soft cap",
    "gpt_oss": "sinks as a column, experts",
    "granite_swa": "sinks through logsumexp",
    "gemma3n_text": "shared keys",
    "llama4_text": "chunked layers, complex RoPE",
    "deepseek_v3": "latent attention",
    "mimo_v2_flash": "keys and values of different widths",
    "bloom": "ALiBi, baddbmm",
    "gpt_bigcode": "multi-query",
    "roberta": "positions that start after the padding id",
    "lfm2": "convolution",
    "qwen3_5_text": "DeltaNet",
}
SLOW = {
    "mpt": "ALiBi sliced from its end",
    "xglm": "bmm",
    "jamba": "Mamba",
    "jetmoe": "experts that sort the tokens, for the queries too",
    "dbrx": "a loop over the experts that have tokens",
    "xmod": "rows selected by a constant",
    "xlm": "an assertion on lengths",
    "zaya": "a layer with state, which is no cell but has only shifts",
}

IN_ONNX_TOO = ("gpt_oss", "llama4_text", "deepseek_v3", "bloom", "lfm2", "qwen3_5_text")
RECALLS = ("gemma2", "gemma3n_text", "llama4_text", "deepseek_v3", "bloom", "roberta", "lfm2")


@pytest.mark.parametrize("name", [*FORMS, *(pytest.param(x, marks=pytest.mark.slow) for x in SLOW)])
def test_works(name, export_of, tmp_path):
    model = original(name)
    lm = transformed(name)
    expected = assert_works(model, lm, 24)
    if name in (*IN_ONNX_TOO, *SLOW):
        export_of(name, tmp_path)
        assert mean_kl(assert_works(model, sh_compile.load_onnx(tmp_path), 24), expected) <= MAX_KL


@pytest.mark.parametrize(
    "name", [x if x in RECALLS else pytest.param(x, marks=pytest.mark.slow) for x in FORMS]
)
def test_recalls(name):
    assert_recalls(transformed(name, 40, recall=True))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fuyu", "vision-encoder-decoder"])
def test_a_batch_of_images_gets_the_tokens_of_the_original(name):
    """One gives its decoder positions that count padding. The other's encoder takes only pixels."""
    given = media.inputs(model := tiny.build(name)) | {"max_new_tokens": 8, "do_sample": False}
    lm = sh_compile.transform(model, 64, backend="eager")
    assert lm.generate(**given).equal(model.generate(**given))


def test_shared_keys_are_written_once():
    graph = transformed("gemma3n_text").graph_module
    assert len(find(graph, write_slots)) < 2 * len(find(graph, BUDGETED_ATTENTION))


def test_latent_attention_costs_no_more_than_in_transformers():
    model = original("deepseek_v3")
    lm = transformed("deepseek_v3", 100, policy="window")
    output = model(random_ids(1, 100), use_cache=True)
    cache = output.get("cache") or output.get("past_key_values")
    theirs = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
    positions = 100 * 4 * len(cache.layers)
    assert lm.new_cache().nbytes - positions <= theirs
    assert lm.engine.layout.full_cache_bytes(100) <= theirs


def test_no_saving_is_claimed_where_all_layers_slide():
    report = transformed("mistral").report
    assert report.cache_bytes == report.full_cache_bytes and "no saving" in str(report)


def test_a_window_of_300_is_exact_at_400_tokens():
    model = zoo.build("mistral", sliding_window=300, max_position_embeddings=1024)
    lm = sh_compile.transform(model, 512, backend="eager")
    tokens = random_ids(1, 400)
    assert_close(lm(tokens).logits, model(tokens).logits)


LONG = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "factor": 4.0}
SWITCHES = {
    "phi3": {
        "rope_parameters": {**LONG, "rope_theta": 1e4},
        "original_max_position_embeddings": 200,
        "max_position_embeddings": 800,
    },
    "llama": {
        "rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4},
        "max_position_embeddings": 200,
    },
}


@pytest.mark.parametrize("name", SWITCHES)
def test_rope_that_switches_is_right_up_to_there_and_an_error_past_it(name):
    model = zoo.build(name, **SWITCHES[name])
    tokens = random_ids(1, 400)
    expected = model(tokens[:, :200]).logits
    again = model(tokens[:, [*range(4), *range(134, 330)]]).logits[:, 70:]
    assert not torch.allclose(model(tokens).logits[:, :200], expected, atol=1e-2)
    lm = sh_compile.transform(model, 512, backend="eager")
    model(tokens)  # which changes its frequencies, and is no change to the model
    assert_close(lm(tokens[:, :200]).logits, expected)
    with pytest.raises(ValueError, match=r"position limit is 200: .*RoPE"):
        lm(tokens)
    # With recall, the text goes on from its first 4 and its newest 66 tokens.
    lm = sh_compile.transform(model, 512, backend="eager", recall=True)
    assert_close(lm(tokens).logits[:, :330], torch.cat([expected, again], 1))


def test_a_model_without_attention_is_refused():
    with pytest.raises(sh_compile.UnsupportedModelError, match="no attention"):
        sh_compile.transform(zoo.build("mamba"))


@pytest.mark.slow
def test_a_generate_that_adds_tokens_is_refused(tmp_path):
    sh_compile.export_onnx(lm := transformed("xlm"), tmp_path)
    for either in (lm, sh_compile.load(tmp_path)):
        with pytest.raises(ValueError, match="its own generate appends a token"):
            either.generate(random_ids(1, 5), max_new_tokens=2)
    with pytest.raises(ValueError, match="its own generate appends a token"):
        sh_compile.Session(tmp_path).generate([3, 4], max_new_tokens=2)
