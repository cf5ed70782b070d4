"""What a system is timed on: a model, a batch of prompts and a budget.

Each peer's environment imports this file, and not all of them have torch.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

RANDOM_8B = "random-8b"
LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}


@dataclass(frozen=True)
class Workload:
    model: str
    batch: int
    prompt: int
    budget: int
    steps: int = 128
    device: str = "cpu"
    threads: int = 2
    text: str | None = None  # a file of token ids; by default the prompts are random
    passages: str | None = None  # a file of token ids, whose logits are wanted afterwards
    grow_batch: bool = False  # afterwards, until the device's memory runs out

    def prompts(self, length: int) -> np.ndarray:
        if self.text is not None:
            return np.stack(
                [part[:length] for part in np.array_split(np.load(self.text), self.batch)]
            )
        return np.random.default_rng(0).integers(100, 20_000, (self.batch, length))


def load(work: Workload) -> Any:
    import torch
    import transformers

    torch.set_num_threads(work.threads)
    if work.model != RANDOM_8B:
        model = transformers.AutoModelForCausalLM.from_pretrained(work.model, dtype=torch.float32)
        return model.to(work.device)
    config = transformers.LlamaConfig(**LLAMA_3_8B, max_position_embeddings=131072)
    with torch.device(work.device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
