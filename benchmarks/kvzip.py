"""For recall.py, in kvpress's environment: print KVzip's replies at a fifth of the cache."""

import json
import sys
from pathlib import Path

import torch
from kvpress import KVzipPress
from transformers import pipeline

model, text, questions, most = json.loads(Path(sys.argv[1]).read_text())
ask = pipeline("kv-press-text-generation", model=model, dtype=torch.float32, device="cpu")
press = KVzipPress(compression_ratio=0.8)
print(json.dumps(ask(text, questions=questions, press=press, max_new_tokens=most)["answers"]))
