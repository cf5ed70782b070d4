"""Tiny random models of every causal-LM type in transformers."""

import json
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

ZOO = json.loads(Path(__file__).with_name("zoo.json").read_text())


def build(name, attention=None, **overrides):
    torch.manual_seed(0)
    config = AutoConfig.for_model(name, **ZOO[name]["kwargs"] | overrides)
    return wake(AutoModelForCausalLM.from_config(config, attn_implementation=attention))


def wake(model):
    with torch.no_grad():
        for parameter in model.parameters():
            if not parameter.any():  # zero gates, biases and sinks would hide errors
                parameter.normal_(std=0.2)
    return model.float().eval()
