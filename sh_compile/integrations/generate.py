"""Lets transformers' ``generate`` drive an engine, and stops it where it would go wrong silently.

transformers passes the whole history at every step. The cache knows how many real tokens of each
row it has seen, and their hash or ids, so the rest can be checked and fed however it is padded.
"""

import inspect
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, StoppingCriteriaList

from ..distributed.ranks import Ranks
from ..runtime import Cache, Engine, RecallEngine
from .inputs import check_pin, check_tokens, real_rows

_parameters = inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
CACHE = "cache" if "cache" in _parameters else "past_key_values"

ROLLS_BACK = "assisted decoding takes tokens back, and evicted ones cannot be restored"
REFUSED = {
    "output_attentions": "attention is over slots, which stop being positions after eviction",
    "output_hidden_states": "the rewritten graph returns only logits",
    "labels": "there are no gradients; compute a loss from the logits",
    "inputs_embeds": "the rewritten graph starts from token ids",
    "position_ids": "each row's positions follow from its real tokens",
    "assistant_model": ROLLS_BACK,
    "prompt_lookup_num_tokens": ROLLS_BACK,
    "assistant_early_exit": ROLLS_BACK,
    "is_assistant": ROLLS_BACK,
    "cache_implementation": "the model brings its own cache",
    "custom_generate": "only greedy search, sampling and beam search are known to be right",
}


def refuse_keywords(keywords: Mapping[str, Any]) -> None:
    for name, value in keywords.items():
        if name not in REFUSED:
            raise ValueError(f"unknown keyword argument {name!r}")
        if value is not None and value is not False:
            raise ValueError(f"{name} is not supported: {REFUSED[name]}")


def one_cache(cache: Cache | None, past_key_values: Cache | None) -> Cache | None:
    if cache is not None and past_key_values is not None:
        raise ValueError("give the cache once: as cache or as past_key_values")
    return past_key_values if cache is None else cache


class _WatchedCriteria(StoppingCriteriaList):
    """Remembers which rows have finished, because transformers goes on feeding them padding."""

    finished: Tensor | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        done = super().__call__(*args, **kwargs)
        self.finished = done.cpu() if self.finished is None else self.finished | done.cpu()
        return done


class BudgetedGenerationMixin(GenerationMixin):
    engine: Engine
    ranks: Ranks | None

    def generate(self, inputs: Tensor | None = None, *args: Any, **kwargs: Any) -> Any:
        """As in transformers. A ``cache`` is continued; give the whole history with it.

        ``pin`` is the number of first tokens that stay as they are, or one number for each row.
        """
        refuse_keywords({name: value for name, value in kwargs.items() if name in REFUSED})
        cache = one_cache(kwargs.pop("cache", None), kwargs.pop("past_key_values", None))
        if (tokens := kwargs.get("input_ids", inputs)) is not None:
            check_tokens(tokens, kwargs.get("attention_mask"), self.engine.bounds.vocab_size)
        if cache is not None:
            kwargs[CACHE] = self.engine.check_cache(cache)
        if (pin := kwargs.pop("pin", None)) is not None:
            kwargs["pins"] = check_pin(pin, 1 if tokens is None else len(tokens))

        def is_true_of_us(record: logging.LogRecord) -> bool:
            return "right-padding was detected" not in record.getMessage()

        logger = logging.getLogger(GenerationMixin.__module__)
        logger.addFilter(is_true_of_us)
        try:
            with self.engine.runner.running():
                output = super().generate(inputs, *args, **kwargs)
        finally:
            logger.removeFilter(is_true_of_us)
        if self.ranks is not None and not self.ranks.agree(getattr(output, "sequences", output)):
            raise RuntimeError("the ranks chose different tokens: give all the same settings")
        return output

    def _validate_generation_mode(self, mode: Any, config: GenerationConfig, *args: Any) -> None:
        refuse_keywords({name: getattr(config, name, None) or None for name in REFUSED})
        if mode.value not in ("greedy_search", "sample", "beam_search", "beam_sample"):
            raise ValueError(f"{mode.value} is not supported: {REFUSED['custom_generate']}")
        if config.use_cache is False:
            raise ValueError("use_cache=False is not supported: it would feed every token again")
        super()._validate_generation_mode(mode, config, *args)

    def _validate_model_kwargs(self, model_kwargs: dict[str, Any]) -> None:
        super()._validate_model_kwargs({k: v for k, v in model_kwargs.items() if k != "pins"})

    def _prepare_generated_length(self, *args: Any, **kwargs: Any) -> GenerationConfig:
        """transformers cuts a default length to the model's positions, which recall outlasts."""
        config = kwargs.get("generation_config") or args[0]
        if isinstance(self.engine, RecallEngine) and config.max_new_tokens is None:
            if kwargs.get("has_default_max_length"):
                config.max_new_tokens = config.max_length
        return super()._prepare_generated_length(*args, **kwargs)

    def _prepare_cache_for_generation(self, *args: Any, **kwargs: Any) -> None:
        """Left to ``_begin``."""

    def _sample(self, input_ids: Tensor, **kwargs: Any) -> Any:
        self._begin(input_ids, kwargs)
        if any(hasattr(criterion, "eos_token_id") for criterion in kwargs["stopping_criteria"]):
            watched = _WatchedCriteria(kwargs["stopping_criteria"])
            kwargs |= {"stopping_criteria": watched, "watched": watched}
        return super()._sample(input_ids, **kwargs)

    def _beam_search(self, input_ids: Tensor, **kwargs: Any) -> Any:
        self._begin(input_ids, kwargs)
        return super()._beam_search(input_ids, **kwargs)

    def _begin(self, input_ids: Tensor, kwargs: dict[str, Any]) -> None:
        """Make all checks before any work is done, and put a cache for every row in ``kwargs``."""
        engine, config = self.engine, kwargs["generation_config"]
        config.prefill_chunk_size = None  # the engine chunks by itself
        ours = ("logits_processor", "stopping_criteria", "generation_config", "synced_gpus",
                "streamer", "attention_mask", "logits_to_keep", "use_cache", "tokenizer",
                "pins", CACHE)  # fmt: skip
        refuse_keywords({k: v for k, v in kwargs.items() if k not in ours and v is not None})
        copies = max(config.num_beams or 1, config.num_return_sequences or 1)
        given = input_ids, kwargs.get("attention_mask")
        tokens, mask = check_tokens(*given, engine.bounds.vocab_size)
        tokens, mask = tokens[::copies], mask[::copies]
        if mask.shape != tokens.shape:
            raise ValueError(
                "generate needs the whole history, with an attention_mask of its shape"
            )
        prompts = real_rows(tokens, mask)
        for row in (number for number, prompt in enumerate(prompts) if not len(prompt)):
            raise ValueError(f"the prompt is empty: attention_mask hides every token of row {row}")
        if self.ranks is not None:
            if not self.ranks.agree(tokens.masked_fill(~mask, -1)):
                raise ValueError("the ranks were given different prompts")
            self.ranks.share_random_state()
        cache = self._cache_for(kwargs.get(CACHE), prompts, copies)
        engine.check_prompts(cache, prompts)
        engine.check_length(int(mask.sum(1).max()) + config.max_length - tokens.shape[1] - 1)
        if (pins := kwargs.pop("pins", None)) is not None:
            engine.pin(cache, pins)
        for criterion in kwargs["stopping_criteria"] if isinstance(engine, RecallEngine) else ():
            if hasattr(criterion, "max_position_embeddings"):  # it would warn of the limit
                criterion.max_position_embeddings = None

        engine.begin(cache, prompts)
        if copies > 1:  # read each prompt once, up to its last token
            engine.read(cache, [p[seen:-1] for p, seen in zip(prompts, cache.seen, strict=True)])
            cache = cache.select_rows([row for row in range(len(tokens)) for _ in range(copies)])
        kwargs |= {CACHE: cache, "prompt_width": tokens.shape[1]}

    def _cache_for(self, given: Cache | None, prompts: list[np.ndarray], copies: int) -> Cache:
        """A cache that goes on in several ways is copied, and keeps its text."""
        if given is None:
            return self.engine.new_cache(len(prompts))
        if given.batch_size == 1 < len(prompts) and given.seen[0]:
            return self.engine.fork(given, [0] * len(prompts), prompts)
        self.engine.check_cache(given, len(prompts))
        return self.engine.fork(given, range(len(prompts)), prompts) if copies > 1 else given

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, **kwargs: Any
    ) -> dict[str, Any]:
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        new = _unseen(kwargs[CACHE], mask.cpu().bool())
        if (watched := kwargs.get("watched")) is not None and watched.finished is not None:
            new &= ~watched.finished[:, None]
        if input_ids.shape[1] > kwargs["prompt_width"]:
            self.engine.follow(kwargs[CACHE], real_rows(input_ids[:, -1:].cpu(), new[:, -1:]))
        start = int(new.any(0).int().argmax()) if new.any() else -1
        step = {"input_ids": input_ids[:, start:], "attention_mask": new[:, start:]}
        return step | {"cache": kwargs[CACHE], "logits_to_keep": 1, "generating": True}


def _unseen(cache: Cache, mask: Tensor) -> Tensor:
    return mask & (mask.cumsum(1) > torch.tensor(cache.seen)[:, None])
