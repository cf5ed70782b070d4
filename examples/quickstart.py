"""Read a long text into a small cache once, and then ask several questions about it."""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import sh_compile

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
backend = sys.argv[2] if len(sys.argv) > 2 else "inductor"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

lm = sh_compile.transform(model, budget=320, backend=backend)
print(lm.report)

story = tokenizer.encode(Path(__file__).with_name("story.txt").read_text(), return_tensors="pt")
cache = lm(story, logits_to_keep=1).cache
print(cache)

for question in ("What does the ferry carry?", "Why did the river rise?"):
    asked = tokenizer.encode(f"\n\nQuestion: {question}\nAnswer:", return_tensors="pt")
    history = torch.cat([story, asked], 1)  # generate takes the whole history, and feeds the rest
    output = lm.generate(history, cache=cache.clone(), max_new_tokens=16)
    print(question, tokenizer.decode(output[0, history.shape[1] :]))
