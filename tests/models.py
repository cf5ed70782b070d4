"""Models that several test files use. Capture takes seconds, so each is analysed once."""

import functools

import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from sh_compile.compiler import CompileOptions, analyse
from sh_compile.integrations.factory import build_model
from . import fake, plain, zoo

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
CHECKPOINTS = [SMOL, GPT2, "EleutherAI/pythia-160m"]


@functools.cache
def original(name, dtype=torch.float32):
    torch.manual_seed(0)
    if name in ("nano", "rotary"):
        return getattr(plain, name)().to(dtype)
    return zoo.build(name).to(dtype)


@functools.cache
def program(name, dtype=torch.float32):
    return analyse(original(name, dtype))


def transformed(name, budget=24, dtype=torch.float32, backend="eager", **settings):
    """What ``transform(original(name), ...)`` returns; but it only evicts, unless asked."""
    settings.setdefault("recall", False)
    return build_model(
        program(name, dtype), CompileOptions.checked(budget, backend=backend, **settings)
    )


def pretrained(name, attention=None):
    return AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation=attention
    )


def byte_tokenizer():
    return PreTrainedTokenizerFast(
        tokenizer_object=fake.byte_level_core(),
        eos_token="<end>",
        pad_token="<end>",
        chat_template=fake.TEMPLATE,
    )


def save_tiny(folder, name="llama", **settings):
    ends = {"bos_token_id": None, "eos_token_id": 0, "pad_token_id": 0}
    model = zoo.build(name, vocab_size=257, **ends, **settings)
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return model
