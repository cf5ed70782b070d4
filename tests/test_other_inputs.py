"""Trained models that take a picture, a text to encode, or sound. Each gives its own tokens."""

import pytest
import torch
import transformers
from matplotlib import cbook
from PIL import Image

import sh_compile

pytestmark = pytest.mark.slow
GREEDY = {"max_new_tokens": 30, "do_sample": False}


def assert_same_tokens(kind, name, inputs, folder, **settings):
    model = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32)
    lm = sh_compile.transform(model, 200, backend="eager")
    ours, expected = (m.generate(**inputs, **GREEDY, **settings) for m in (lm, model))
    assert torch.equal(ours, expected)
    sh_compile.export_onnx(lm, folder)
    assert torch.equal(sh_compile.load(folder).generate(**inputs, **GREEDY, **settings), expected)
    return ours


def test_smolvlm(tmp_path):
    processor = transformers.AutoProcessor.from_pretrained(
        name := "HuggingFaceTB/SmolVLM-256M-Instruct"
    )
    content = [{"type": "image"}, {"type": "text", "text": "Describe this picture."}]
    text = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    image = Image.open(cbook.get_sample_data("grace_hopper.jpg"))
    inputs = processor(text=text, images=[image], do_image_splitting=False, return_tensors="pt")
    reply = processor.decode(
        assert_same_tokens("AutoModelForImageTextToText", name, inputs, tmp_path)[0]
    )
    assert type(transformers.AutoProcessor.from_pretrained(tmp_path)) is type(processor)
    assert "flag" in reply or "uniform" in reply


def test_flan_t5(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name := "google/flan-t5-small")
    texts = ["Translate to German: The house is small and the garden is big.", "What is a dog?"]
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    tokens = assert_same_tokens("AutoModelForSeq2SeqLM", name, inputs, tmp_path)
    assert "Haus" in tokenizer.decode(tokens[0])


def test_whisper(tmp_path):
    processor = transformers.AutoProcessor.from_pretrained(name := "openai/whisper-tiny")
    seconds = torch.arange(48_000) / 16_000
    audios = [(2000 * seconds**2).sin().numpy(), (torch.randn(48_000) * seconds.sin()).numpy()]
    inputs = processor(audios, sampling_rate=16_000, return_tensors="pt")
    assert_same_tokens("AutoModelForSpeechSeq2Seq", name, inputs, tmp_path, return_timestamps=True)
