"""transformers' logits processors in our own sampler, for settings that it does not have.

A model's generation config may ask for one, such as ``no_repeat_ngram_size`` or ``typical_p``.
"""

import copy

import numpy as np
import torch
from transformers import LogitsProcessorList

from ..generation import SamplingParams
from ..runtime import Array
from .model import BudgetedModel

# These change the search, and not a token's logits, so no processor can apply them.
SEARCH_SETTINGS = frozenset({
    "num_beams", "num_beam_groups", "num_return_sequences", "length_penalty", "early_stopping",
    "diversity_penalty", "penalty_alpha", "dola_layers", "constraints", "force_words_ids",
    "token_healing", "max_time", "assistant_early_exit", "use_mtp", "output_attentions",
    "output_hidden_states",
})  # fmt: skip
# Our settings that transformers' processors then apply too, so that all come in its order. These
# are the values at which our sampler leaves the logits alone.
HANDED_OVER = {
    "repetition_penalty": 1, "min_new_tokens": 0, "suppress_tokens": (), "temperature": 1,
    "top_k": 0, "top_p": 1, "min_p": 0,
}  # fmt: skip


class TransformersProcessor:
    """A ``LogitsProcessor`` of ours that calls a list of transformers' on the whole history."""

    def __init__(self, processors: LogitsProcessorList, history: torch.Tensor) -> None:
        self.processors = processors
        self.history = history  # [1, tokens]

    def process(self, scores: Array) -> None:
        tensor = torch.from_numpy(scores) if isinstance(scores, np.ndarray) else scores
        with torch.no_grad():
            tensor.copy_(self.processors(self.history, tensor[None])[0])

    def accept(self, token: int) -> None:
        self.history = torch.cat([self.history, self.history.new_full((1, 1), token)], 1)


def transformers_processor(
    lm: BudgetedModel, params: SamplingParams, prompt: np.ndarray
) -> tuple[TransformersProcessor, SamplingParams]:
    """Build a reply's processor from the model's config. Return it, and the remaining settings."""
    device = torch.device(lm.engine.device.for_sampling().name)
    history = torch.from_numpy(prompt)[None].to(device)
    config = copy.deepcopy(lm.generation_config)
    config.do_sample = not params.is_greedy
    config.num_beams = 1
    config.max_length = len(prompt) + params.max_new_tokens
    config.eos_token_id = list(params.eos_token_id) or None
    for name in HANDED_OVER:
        setattr(config, name, getattr(params, name))
    config.repetition_penalty = float(params.repetition_penalty)
    config.temperature = float(params.temperature)
    config.suppress_tokens = list(params.suppress_tokens) or None
    lm._prepare_special_tokens(config, kwargs_has_attention_mask=True, device=device)
    processors = lm._get_logits_processor(
        config, input_ids_seq_length=len(prompt), encoder_input_ids=history, device=device
    )
    remaining = params.model_copy(update=HANDED_OVER | {"do_sample": config.do_sample})
    return TransformersProcessor(processors, history), remaining
