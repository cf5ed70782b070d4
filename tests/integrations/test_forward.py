"""Calling a transformed model: arguments, results, limits and errors."""

import subprocess
import sys
import warnings

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import sh_compile
from sh_compile import UnsupportedModelError
from sh_compile.layout.budget import default_budget
from .. import plain, zoo
from ..models import original, transformed
from ..promises import assert_close, random_ids


@pytest.fixture(scope="module")
def lm():
    return transformed("llama")


def test_the_model_alone_is_enough():
    lm = sh_compile.transform(original("llama"))
    assert lm.report.sites[0].slots == (128, 128)
    assert list(map(default_budget, [None, 256, 8192, 131072])) == [1024, 128, 1638, 4096]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"budget": 0}, "budget must be a positive integer"),
        ({"budget": -8}, "budget must be a positive integer"),
        ({"budget": 64.0}, "budget must be a positive integer"),
        ({"budget": True}, "budget must be a positive integer"),
        ({"budget": "lots"}, "budget 'lots' is not"),
        ({"budget": 8}, "budget 8 is too small for the policy Merge"),
        ({"budget": 32, "chunk": 32}, "too small"),
        ({"chunk": 0}, "chunk must be a positive integer"),
        ({"policy": "lru"}, "unknown policy 'lru'.*merge"),
        ({"kv_bits": 3}, "kv_bits must be"),
        ({"backend": "fast"}, "unknown backend 'fast'"),
        ({"mesh": 2}, "mesh must be a DeviceMesh"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ValueError, match=message):
        sh_compile.transform(original("nano"), **settings)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_ids": torch.zeros(1, 0, dtype=torch.int64)}, "prompt is empty"),
        ({"attention_mask": torch.zeros(1, 2)}, "prompt is empty"),
        ({"input_ids": torch.tensor([[1, 256]])}, "token id 256 is outside the vocabulary"),
        ({"input_ids": torch.tensor([[1, -1]])}, "token id -1 is outside the vocabulary"),
        ({"input_ids": torch.tensor([1, 2])}, r"shape \[batch, tokens\]"),
        ({"input_ids": torch.ones(1, 2)}, "must hold integers"),
        ({"attention_mask": torch.ones(1, 1)}, "shorter"),
        ({"attention_mask": torch.tensor([[1, 2]])}, "zeros and ones"),
        ({"attention_mask": torch.ones(1, 5)}, "3.* earlier tokens"),
        ({"cache": transformers.DynamicCache()}, "must come from lm.new_cache"),
        ({"past_key_value": 1}, "unknown keyword argument 'past_key_value'"),
        ({"output_attentions": True}, "output_attentions"),
        ({"labels": torch.ones(1, 2)}, "labels"),
    ],
)
def test_bad_input(lm, arguments, message):
    with pytest.raises(ValueError, match=message):
        lm(**{"input_ids": random_ids(1, 2), **arguments})


def test_encoders_are_refused():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 50}
    config = transformers.BertConfig(intermediate_size=16, **sizes)
    for kind, reason in (("BertModel", "not an encoder"), ("BertForMaskedLM", "not causal")):
        with pytest.raises(UnsupportedModelError, match=reason):
            sh_compile.transform(getattr(transformers, kind)(config))


def test_both_names_of_the_cache(lm):
    tokens = random_ids(1, 12)
    first = lm(tokens[:, :5], use_cache=True, return_dict=True)
    assert first.cache is first.past_key_values is first["past_key_values"]
    logits, cache = lm(tokens[:, 5:], past_key_values=first.cache, return_dict=False)
    assert cache is first.cache
    assert_close(logits, original("llama")(tokens).logits[:, 5:])


def test_logits_to_keep_counts_real_tokens(lm):
    tokens = random_ids(2, 50)
    mask = torch.arange(50) < torch.tensor([[50], [31]])
    every, kept = (lm(tokens, mask, logits_to_keep=n).logits for n in (0, 3))
    assert_close(kept, torch.stack([every[0, 47:], every[1, 28:31]]))


def test_labels_give_the_originals_loss_however_rows_are_padded(lm):
    tokens = random_ids(2, 20)
    mask = torch.arange(20) >= torch.tensor([[0], [6]])
    labels = tokens.masked_fill(torch.arange(20) % 5 == 0, -100)
    rows = [(tokens[:1], labels[:1]), (tokens[1:, 6:], labels[1:, 6:])]
    losses = torch.stack([original("llama")(ids, labels=own).loss for ids, own in rows])
    counts = torch.tensor([(own[0, 1:] >= 0).sum() for _, own in rows])
    assert_close(lm(tokens, mask, labels=labels)[0], (losses * counts).sum() / counts.sum())


def test_gradients_are_refused(lm):
    with torch.enable_grad(), pytest.raises(RuntimeError, match="gradients are not supported"):
        lm(random_ids(1, 4)).logits.sum().backward()


def test_a_cache_from_inference_mode_works_outside_it(lm):
    tokens = random_ids(1, 60)
    with torch.inference_mode():
        cache = lm(tokens[:, :40]).cache
    assert_close(lm(tokens[:, 40:], cache=cache).logits, lm(tokens).logits[:, 40:])


@pytest.mark.parametrize(("name", "limit"), [("gpt2", 256), ("nano", plain.POSITIONS)])
def test_past_a_learned_table_nothing_is_done(name, limit):
    lm = transformed(name, 128)
    tokens = random_ids(1, limit + 1)
    cache = lm(tokens[:, :10]).cache
    with pytest.raises(ValueError, match=f"position limit is {limit}"):
        lm(tokens[:, 10:], cache=cache)
    with pytest.raises(ValueError, match=f"position limit is {limit}"):
        lm.generate(tokens[:, :20], max_new_tokens=limit, cache=cache, eos_token_id=None)
    assert cache.seen == [10]
    assert lm(tokens[:, 10:limit], cache=cache).logits.isfinite().all()


def test_past_the_trained_length_there_is_one_warning():
    lm = transformed("llama", 128)
    with warnings.catch_warnings(record=True, action="always") as caught:
        cache = lm(random_ids(1, 256)).cache
        assert not caught
        lm(random_ids(1, 1), cache=cache)
        lm(random_ids(1, 300))
    assert ["256 positions" in str(warning.message) for warning in caught] == [True]


def test_nothing_of_the_size_of_the_context_is_allocated(monkeypatch):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            sizes = (max(x.shape, default=0) for x in tree_leaves(result) if torch.is_tensor(x))
            self.size = max(self.size, *sizes, 0)
            return result

    model = zoo.build("llama", max_position_embeddings=131072)
    lm = sh_compile.transform(model, 64, backend="eager")
    monkeypatch.setattr(lm.engine.watch, "check_fully", lambda: None)  # which sums the weights
    with Largest() as largest:
        lm.generate(random_ids(1, 100), max_new_tokens=2)
    assert 64 <= largest.size < 4096
    assert all(max(x.shape, default=0) < 4096 for x in lm.graph_module.state_dict().values())


def test_importing_changes_no_global_state():
    script = """
import logging, os, warnings, torch, torch._inductor.config, torch._dynamo.config, transformers
from transformers import AutoModelForCausalLM, PreTrainedModel, LlamaForCausalLM
def state():
    configs = [m.get_config_copy() for m in (torch._inductor.config, torch._dynamo.config)]
    return (configs, dict(os.environ), list(warnings.filters), torch.get_num_threads(),
            torch.is_grad_enabled(), torch.get_rng_state().tolist(), logging.root.level,
            dict(vars(PreTrainedModel)), dict(vars(transformers.GenerationMixin)))
before = state()
import sh_compile
sh_compile.transform, sh_compile.calibrate, sh_compile.testing
assert before == state()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
