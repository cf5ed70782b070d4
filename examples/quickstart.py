"""Prefill a long text into a small cache once, and then ask a batch of questions about it."""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import sh_compile

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
backend = sys.argv[2] if len(sys.argv) > 2 else "inductor"
tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

lm = sh_compile.transform(model, budget=320, backend=backend)
print(lm.report)

story = tokenizer.encode(Path(__file__).with_name("story.txt").read_text(), return_tensors="pt")
cache = lm(story, logits_to_keep=1).cache
print(cache)

questions = ["What was the brown dog afraid of?", "Why did the river rise?"]
texts = [f"\n\nQuestion: {question}\nAnswer:" for question in questions]
asked = tokenizer(texts, add_special_tokens=False, padding=True, return_tensors="pt")
# generate takes the whole history and feeds the rest. The one-row cache is copied for each row.
stories = story.expand(len(questions), -1)
history = torch.cat([stories, asked.input_ids], 1)
mask = torch.cat([torch.ones_like(stories), asked.attention_mask], 1)
output = lm.generate(history, attention_mask=mask, cache=cache, max_new_tokens=16)
for question, answer in zip(questions, output[:, history.shape[1] :], strict=True):
    print(question, tokenizer.decode(answer, skip_special_tokens=True))
