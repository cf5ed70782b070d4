"""Each field of ``GenerationConfig`` and argument of ``generate`` is as in stock, or refused."""

import inspect

import pytest
import torch
import transformers
from transformers import GenerationConfig

import sh_compile
from .. import models
from ..promises import assert_close

SAMPLE = {"do_sample": True}
BEAMS = {"num_beams": 3}
DICT = {"return_dict_in_generate": True}
ENDS = {"eos_token_id": list(range(1, 90))}
TOKENIZER = {"tokenizer": models.byte_tokenizer()}
TOKENIZER["tokenizer"].bos_token = "<end>"
PROMPT = torch.tensor([[70, 71, 72, 70, 71, 90], [0, 0, 80, 81, 82, 83]])

# The name -> its value, and the other settings that it needs to have an effect.
AS_IN_STOCK = {
    "max_length": (11, {"max_new_tokens": None}),
    "max_new_tokens": (3, {}),
    "min_length": (12, ENDS),
    "min_new_tokens": (6, ENDS),
    "early_stopping": (True, BEAMS | ENDS),
    "max_time": (0.0, {}),
    "stop_strings": (list("aeiou"), TOKENIZER | {"suppress_tokens": [0, *range(91, 257)]}),
    "do_sample": (True, {}),
    "num_beams": (2, {}),
    "cache_config": ({}, {}),
    "max_cache_len": (30, {}),
    "temperature": (0.05, SAMPLE),
    "top_k": (3, SAMPLE),
    "top_p": (0.3, SAMPLE),
    "min_p": (0.8, SAMPLE),
    "top_h": (0.4, SAMPLE),
    "typical_p": (0.3, SAMPLE),
    "epsilon_cutoff": (0.02, SAMPLE),
    "eta_cutoff": (0.5, SAMPLE),
    "repetition_penalty": (2.0, {}),
    "encoder_repetition_penalty": (3.0, {}),
    "length_penalty": (-2.0, BEAMS | ENDS),
    "no_repeat_ngram_size": (1, {}),
    "encoder_no_repeat_ngram_size": (1, {}),
    "bad_words_ids": ([[n] for n in range(1, 200)], {}),
    "renormalize_logits": (True, BEAMS | {"repetition_penalty": 2.0}),
    "forced_bos_token_id": (7, {"inputs": PROMPT[:1, :1], "attention_mask": None}),
    "forced_eos_token_id": (7, {}),
    "remove_invalid_values": (True, {}),
    "exponential_decay_length_penalty": ((2, 3.0), {"eos_token_id": 9}),
    "suppress_tokens": (list(range(200)), {}),
    "begin_suppress_tokens": (list(range(200)), {}),
    "sequence_bias": ([[[7], 9.0]], {}),
    "token_healing": (True, TOKENIZER | {"inputs": PROMPT[:1], "attention_mask": None}),
    "guidance_scale": (3.0, {}),
    "watermarking_config": (transformers.WatermarkingConfig(bias=5.0), {}),
    "num_return_sequences": (2, SAMPLE),
    "output_scores": (True, DICT),
    "output_logits": (True, DICT | BEAMS),
    "return_dict_in_generate": (True, {}),
    "pad_token_id": (5, ENDS),
    "bos_token_id": (5, {"inputs": None, "attention_mask": None}),
    "eos_token_id": (list(range(1, 90)), {}),
    "decoder_start_token_id": (5, {}),
    "compile_config": (transformers.CompileConfig(), {}),
    "disable_compile": (True, {}),
    "continuous_batching_config": (transformers.ContinuousBatchingConfig(), {}),
    "low_memory": (False, BEAMS),
    "prefill_chunk_size": (4, {"inputs": PROMPT[:1], "attention_mask": None}),
    "prompt_lookup_num_tokens": (3, {"inputs": PROMPT[:1], "attention_mask": None}),
    # These act only in a mode that is refused.
    "num_assistant_tokens": (3, {}),
    "num_assistant_tokens_schedule": ("heuristic", {}),
    "assistant_confidence_threshold": (0.3, {}),
    "max_matching_ngram_size": (3, {}),
    "assistant_lookbehind": (3, {}),
    "target_lookbehind": (3, {}),
    "assistant_ensemble_weight": (0.5, {}),
    "speculation_type": ("dflash", {}),
    "diversity_penalty": (0.5, {}),
    # The arguments of generate.
    "inputs": (PROMPT.flip(0).clamp_min(1), {"attention_mask": None}),
    "generation_config": (GenerationConfig(repetition_penalty=2.0), {}),
    "logits_processor": ([transformers.SuppressTokensLogitsProcessor(range(200))], {}),
    "stopping_criteria": ([transformers.MaxLengthCriteria(8)], {}),
    "prefix_allowed_tokens_fn": (lambda row, ids: [row + 5, len(ids)], BEAMS),
    "synced_gpus": (False, {}),
    "streamer": (
        transformers.TextIteratorStreamer(TOKENIZER["tokenizer"]),
        {"inputs": PROMPT[:1], "attention_mask": None},
    ),
    "negative_prompt_ids": (PROMPT.flip(1).clamp_min(1), {"guidance_scale": 3.0}),
    "negative_prompt_attention_mask": (
        (PROMPT > 0).long(),
        {"guidance_scale": 3.0, "negative_prompt_ids": PROMPT + 3},
    ),
}
REFUSED = {
    "use_mtp": (True, {}),
    "use_cache": (False, {}),
    "cache_implementation": ("static", {}),
    "output_attentions": (True, DICT),
    "output_hidden_states": (True, DICT),
    "is_assistant": (True, {}),
    "assistant_early_exit": (1, {}),
    "penalty_alpha": (0.6, {"top_k": 4}),
    "dola_layers": ("high", {}),
    "num_beam_groups": (3, BEAMS | {"diversity_penalty": 1.0}),
    "constraints": ([[5]], BEAMS),
    "force_words_ids": ([[5]], BEAMS),
    "assistant_model": (object(), {}),
    "custom_generate": (lambda *args, **kwargs: None, {}),
}
FIELDS = [name for name in vars(GenerationConfig()) if name[0] != "_" and "version" not in name]
ARGUMENTS = list(inspect.signature(transformers.GenerationMixin.generate).parameters)[1:-1]


@pytest.fixture(scope="module")
def model(folder_model):
    return models.pretrained(folder_model)


@pytest.fixture(scope="module")
def lm(model):
    return sh_compile.transform(model, 32, backend="eager")


def generate(lm, **options):
    torch.manual_seed(1)
    usual = {"inputs": PROMPT, "attention_mask": (PROMPT > 0).long(), "max_new_tokens": 8}
    return lm.generate(**usual | {"pad_token_id": 0, "eos_token_id": None} | options)


@pytest.mark.parametrize("name", FIELDS + ARGUMENTS)
def test_a_setting(model, lm, name):
    assert name in AS_IN_STOCK | REFUSED, "transformers has a new setting: say here what it does"
    value, others = (AS_IN_STOCK | REFUSED)[name]
    options = others | {name: value}
    if name in REFUSED:
        with pytest.raises(ValueError, match=f"{name}.* not supported"):
            generate(lm, **options)
        return
    ours, stock = (generate(m, **options) for m in (lm, model))
    assert torch.equal(getattr(ours, "sequences", ours), getattr(stock, "sequences", stock))
    for part in ("scores", "logits"):
        if getattr(stock, part, None) is not None:
            assert_close(torch.stack(ours[part]), torch.stack(stock[part]))


@pytest.mark.parametrize("name", [name for name in REFUSED if name in FIELDS])
def test_it_is_refused_in_a_config_too(lm, name):
    config = GenerationConfig()
    vars(config).update(REFUSED[name][1] | {name: REFUSED[name][0]})
    with pytest.raises(ValueError, match=f"{name}.* not supported"):
        generate(lm, generation_config=config)


def test_and_by_its_place(lm):
    with pytest.raises(ValueError, match="assistant_model is not supported"):
        lm.generate(PROMPT, *[None] * 5, lm)
