"""Score a model with and without a budget in lm-evaluation-harness (pip install lm-eval).

python examples/harness.py [MODEL] [BUDGET]
"""

import os
import sys
from pathlib import Path

import lm_eval
import torch
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from transformers import AutoModelForCausalLM, AutoTokenizer

import sh_compile

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
budget = int(sys.argv[2]) if len(sys.argv) > 2 else 320
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
lm = sh_compile.transform(model, budget=budget, backend="eager")

os.chdir(Path(__file__).parent)  # the task names its text relative to this folder
tasks = TaskManager(include_path=".", include_defaults=False)
for title, scored in (("full cache", model), (f"budget {budget}", lm)):
    wrapped = HFLM(scored, tokenizer=tokenizer, backend="causal")
    results = lm_eval.simple_evaluate(wrapped, tasks=["story"], task_manager=tasks)
    print(f"{title}: {results['results']['story']['bits_per_byte,none']:.4f} bits per byte")
