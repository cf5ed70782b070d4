"""A model that changes after ``transform`` gives its new logits, or is refused."""

import copy
import functools
import gc
import math
import pickle
import weakref

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import sh_compile
from sh_compile.compiler import CompileOptions, analyse
from sh_compile.frontend.changes.checksums import checksums
from sh_compile.integrations.factory import build_model
from .. import plain, zoo
from ..fuzz import changes, differential, grammar
from ..promises import assert_close, random_ids

TOKENS = random_ids(1, 12)
SCALE = 1.0  # which `Lazy` reads


def refused(cause=""):
    return pytest.raises(ValueError, match=f"{cause}.*transform it again")


def build(program, repack=False, **settings):
    return build_model(program, CompileOptions.checked(24, backend="eager", **settings), repack)


@functools.cache
def adapted():
    """A llama with dynamic RoPE and two adapters. Each test leaves it as it was."""
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    base = zoo.build(
        "llama",
        num_hidden_layers=1,
        initializer_range=0.2,
        max_position_embeddings=70,
        rope_parameters=rope,
    )
    adapter = {"r": 4, "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False}
    model = peft.get_peft_model(base, peft.LoraConfig(**adapter, lora_dropout=0.5))
    model.add_adapter("other", peft.LoraConfig(**adapter))
    program = analyse(model.eval())
    return model, build(program), program


def assert_right(model, lm):
    assert_close(lm(TOKENS).logits, model(TOKENS).logits)


def test_adapters_are_refused_until_they_are_as_they_were(tmp_path):
    model, lm, _ = adapted()
    model.set_adapter("other")
    with refused("active_adapter"):
        lm(TOKENS)
    model.set_adapter("default")
    cache = lm(TOKENS).cache
    with model.disable_adapter(), refused("disable"):
        lm(TOKENS[:, :1], cache=cache)
    assert lm(TOKENS[:, :1], cache=cache).cache.seen == [13]

    weights = copy.deepcopy(model.state_dict())
    model.merge_adapter()
    for use in (
        lambda: lm(TOKENS[:, :1], cache=cache),
        lambda: lm.generate(TOKENS, max_new_tokens=1),
        lambda: sh_compile.export_onnx(lm, tmp_path / "export"),
        lambda: lm.save_pretrained(tmp_path / "saved"),
    ):
        with refused("merged_adapters"):
            use()
    model.unmerge_adapter()
    assert_right(model, lm)
    model.load_state_dict(weights)
    assert not list(tmp_path.iterdir())


def test_to_use_the_model_is_no_change(tmp_path):
    model, lm, _ = adapted()
    cache = lm(TOKENS).cache
    model(random_ids(1, 90), output_hidden_states=True)  # which regrows RoPE, and installs hooks
    assert lm(TOKENS[:, :1], cache=cache).cache.seen == [13]
    model.generate(TOKENS, max_new_tokens=2, cache_implementation="static")
    model.get_base_model().save_pretrained(tmp_path)
    model.config.use_cache = False
    model.generation_config.max_length = 7
    model.notes = ["not read by forward"]
    assert lm(TOKENS[:, :1], cache=cache).cache.seen == [14]
    assert_right(model, lm)


def test_to_build_a_model_of_another_class_is_no_change():
    """transformers notes each class in a table that the forward pass of every model reads."""
    model = zoo.build("llama", num_hidden_layers=1)
    lm = sh_compile.transform(model, 24, backend="eager")
    type("Another", (transformers.LlamaModel,), {})(copy.deepcopy(model.config))
    assert_close(lm(TOKENS).logits, model(TOKENS).logits)


def test_settings_buffers_and_train_mode():
    model, lm, _ = adapted()
    body = model.get_base_model().model
    slowest_halved = body.rotary_emb.inv_freq.clone()
    slowest_halved[-1] /= 2  # which no short text shows
    for owner, name, value in (
        (body.rotary_emb, "inv_freq", slowest_halved),
        (body.norm, "variance_epsilon", 1e-5 * math.pi),
        (body.config, "num_hidden_layers", 0),
        (body.layers[0].mlp, "act_fn", nn.Tanh()),
        (type(body.norm), "forward", lambda self, x: x),
        (transformers.models.llama.modeling_llama, "rotate_half", torch.neg),
    ):
        before = getattr(owner, name)
        setattr(owner, name, value)
        try:
            with refused(name):
                lm(TOKENS)
        finally:
            setattr(owner, name, before)
        assert_right(model, lm)
    model.train()  # in which the adapters have dropout
    with refused("train mode"):
        lm(TOKENS)
    model.eval()
    assert_right(model, lm)


def test_an_edit_through_data_is_followed_and_earlier_caches_are_refused(tmp_path):
    model, lm, _ = adapted()
    table = model.get_input_embeddings().weight
    token = int(TOKENS[0, 0])
    row = table[token].clone()
    lm(TOKENS).cache.save(tmp_path / "cache")
    for use in (
        lambda cache: lm(TOKENS, cache=cache),
        lambda cache: lm.generate(TOKENS.repeat(1, 2), cache=cache, max_new_tokens=1),
        lambda cache: cache.save(tmp_path / "stale"),
        pickle.dumps,
    ):
        cache = lm(TOKENS).cache
        table.data[token, 0] += 1
        with pytest.raises(ValueError, match="changed since this cache"):
            use(cache)
    assert_right(model, lm)
    with pytest.raises(ValueError, match="another model"):
        lm.load_cache(tmp_path / "cache")
    table.data[token] = row
    assert lm.load_cache(tmp_path / "cache").seen == [12]


@pytest.mark.parametrize("copies", [{"repack": True}, {"weight_bits": 8}], ids=str)
def test_an_edit_to_a_weight_that_was_copied_is_refused(copies):
    model, _, program = adapted()
    lm = build(program, **copies)
    weight = model.get_base_model().model.layers[0].mlp.up_proj.weight
    cache = lm(TOKENS).cache
    weight.data[0, 0].neg_()
    with refused("up_proj.weight"):
        lm(TOKENS)
    weight.data[0, 0].neg_()
    assert lm(TOKENS, cache=cache).cache.seen == [24]
    weight.data.neg_()
    with refused("up_proj.weight"):
        lm(TOKENS[:, :1], cache=cache)
    weight.data.neg_()


def test_a_change_by_a_callback_stops_generate():
    model, lm, _ = adapted()
    steps = []

    def switch(ids, scores):
        steps.append(model.set_adapter("other"))
        return scores

    for length in (1, 50):
        with refused("active_adapter"):
            lm.generate(
                TOKENS, min_new_tokens=length, max_new_tokens=length, logits_processor=[switch]
            )
        model.set_adapter("default")
    assert len(steps) < 15


def test_an_edit_by_a_callback_is_refused():
    model, lm, _ = adapted()
    weight = model.get_output_embeddings().weight

    def edit(ids, scores):
        weight.data.neg_()
        return scores

    with pytest.raises(ValueError, match="while generate was running"):
        lm.generate(TOKENS, max_new_tokens=1, logits_processor=[edit])
    weight.data.neg_()


def test_a_cache_from_another_transform_follows_its_new_model():
    model, lm, _ = adapted()
    cache = pickle.loads(pickle.dumps(lm(TOKENS).cache))
    lm(TOKENS, cache=cache)
    assert cache.weights is lm.engine.weights  # or each step would compare every weight
    weight = model.get_output_embeddings().weight
    weight.data.neg_()
    with pytest.raises(ValueError, match="changed since this cache"):
        lm(TOKENS[:, :1], cache=cache)
    weight.data.neg_()


class Lazy(plain.Attention):
    """Keeps a table that it regrows, tables by length, a count of its calls, and its last input."""

    def __init__(self):
        super().__init__()
        self.register_buffer("waves", self.make_waves(200), persistent=False)
        self.by_length = {}
        self.calls = 0

    def make_waves(self, length):
        return torch.arange(length)[:, None].cos()

    def attend(self, q, k, v):
        self.calls += 1
        if type(q) is torch.Tensor:  # and so not while it is traced
            self.by_length.setdefault(q.shape[2], torch.ones(q.shape[2]))
            setattr(self, "_".join(["last", "query"]), q)
            if q.shape[2] > len(self.waves):
                self.register_buffer("waves", self.make_waves(q.shape[2]), persistent=False)
        waves = self.waves[: q.shape[2]]
        return F.scaled_dot_product_attention(SCALE * q * waves, k, v, is_causal=True)


def test_what_the_model_caches_is_no_change_unless_the_logits_move(monkeypatch):
    model = plain.Decoder(Lazy, layers=1).eval()
    lm = sh_compile.transform(model, 24, backend="eager")
    cache = lm(TOKENS).cache
    for length in (5, 61, 300):
        model(random_ids(1, length))
        lm(TOKENS[:, :1], cache=cache)
    assert_close(lm(TOKENS).logits, model(TOKENS))

    with monkeypatch.context() as patch, refused("SCALE"):
        patch.setitem(globals(), "SCALE", 1.0001)
        lm(TOKENS)
    model.blocks[0].mixer.waves = model.blocks[0].mixer.waves.sin()
    with refused("waves"):
        lm(TOKENS)


def test_hooks_inference_mode_and_freeing():
    with torch.inference_mode():  # whose tensors have no version counter
        model = plain.rotary(layers=1)
    steering = {"strength": 1.0}
    hook = model.head.register_forward_hook(lambda _, __, y: y * steering["strength"])
    model.blocks[0].parent = functools.partial(nn.Module.eval, model)  # a cycle
    lm = sh_compile.transform(model, 24, backend="eager", repack=True)
    expected = model(TOKENS)
    steering["strength"] = 2.0
    with refused("steering"):
        lm(TOKENS)
    steering["strength"] = 1.0
    with torch.inference_mode():
        model.blocks[0].mixer.q.weight.neg_()
        with refused("q.weight"):
            lm(TOKENS)
        model.blocks[0].mixer.q.weight.neg_()
    hook.remove()
    with refused("has been removed"):
        lm(TOKENS)

    memory = weakref.ref(model.blocks[0].mixer.q.weight.untyped_storage())
    del model, hook
    gc.collect()
    assert memory() is None
    assert_close(lm(TOKENS).logits, expected)


@pytest.fixture(scope="module")
def fuzzed():
    """Its learned table is both read by the graph and folded into the attention's scores."""
    sound = {part: next(iter(next(iter(kinds.values())))) for part, kinds in grammar.PARTS.items()}
    described = sound | {"mask": "window", "bias": "buckets", "mixer": "position table"}
    model = grammar.Decoder(described).eval()
    return model, sh_compile.transform(model, differential.LENGTH, backend="eager")


@pytest.mark.parametrize("name", changes.CHANGES)
def test_each_change_of_the_fuzzer(fuzzed, name, monkeypatch):
    monkeypatch.setattr(changes, "EXPORTED", 0)

    def difference(model, lm):
        tokens = random_ids(1, 50)
        assert_close(lm(tokens).logits, model(tokens))

    assert changes.fault_after_changes(*fuzzed, difference, seed=name, names=[name] * 2) is None


def test_a_weight_that_is_also_folded_and_a_change_of_type_are_refused(fuzzed):
    model, lm = fuzzed
    model.table.data[3, 0].neg_()
    with refused("table"):
        lm(TOKENS)
    model.table.data[3, 0].neg_()
    model.double()
    with refused():
        lm(TOKENS)


@given(st.sampled_from([torch.bfloat16, torch.float32, torch.float64]), st.integers(0, 2**31))
def test_a_checksum_tells_any_simple_edit(dtype, seed):
    seeded = torch.Generator().manual_seed(seed)
    rows, columns, start = (2 + torch.randint(200, [3], generator=seeded)).tolist()
    x = torch.randn(start + rows * columns, generator=seeded).to(dtype)[start:].view(rows, -1)
    one = x.clone()
    one[seed % rows, seed % columns] += 1
    sums = checksums([x, x.clone(), -x, one, x[[1, 0, *range(2, rows)]], x.flip(1)])
    assert sums[0] == sums[1] and len(set(sums)) == len(sums) - 1
