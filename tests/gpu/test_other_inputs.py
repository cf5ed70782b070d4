"""An encoder-decoder and a model that takes images, on a CUDA device, against their originals."""

import copy

import pytest
import torch

import sh_compile
from .. import vision
from ..integrations import test_encoder_decoder as seq2seq

pytestmark = pytest.mark.gpu
GREEDY = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False}


def assert_same_tokens_from_captured_steps(model, inputs):
    lm = sh_compile.transform(copy.deepcopy(model).cuda(), 64)
    ours = lm.generate(**{name: x.cuda() for name, x in inputs.items()}, **GREEDY)
    assert torch.equal(ours.cpu(), model.generate(**inputs, **GREEDY))
    captured = lm.engine.runner.embeddings_runner().cuda_graphs.captured
    assert captured and None not in captured.values()


def test_an_encoder_decoder():
    assert_same_tokens_from_captured_steps(seq2seq.original("t5", None), seq2seq.inputs("t5"))


def test_images_that_shift_the_positions_of_later_tokens():
    assert_same_tokens_from_captured_steps(vision.build("qwen2_5_vl"), vision.inputs("qwen2_5_vl"))
