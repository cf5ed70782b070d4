"""Lets transformers' ``generate`` drive an engine, and stops it where it would go wrong silently.

transformers passes the whole history at every step. The cache knows how many real tokens of each
row it has seen, and their hash or ids, so the rest can be checked and fed however it is padded.
"""

import inspect
import itertools
import logging
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, MaxLengthCriteria, StoppingCriteriaList

from ..distributed.ranks import Ranks
from ..frontend.hf.multimodal import MultimodalEncoder
from ..runtime import NO_EMBEDDINGS, Cache, Engine, RecallEngine, check_pin
from .embeddings import Named, name_embeddings, name_images
from .inputs import check_tokens, mask_as_seen, real_rows
from .refusals import REFUSED, refuse_keywords, refuse_settings

_parameters = inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
CACHE = "cache" if "cache" in _parameters else "past_key_values"
_POSITIONAL = list(inspect.signature(GenerationMixin.generate).parameters)[2:]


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
    multimodal: MultimodalEncoder | None

    @torch.compiler.disable
    def generate(self, inputs: Tensor | None = None, *args: Any, **kwargs: Any) -> Any:
        """As in transformers. A ``cache`` is continued; give the whole history with it.

        ``pin`` is the number of first tokens that stay as they are, or one number for each row.
        """
        given = dict(zip(_POSITIONAL, args, strict=False)) | kwargs
        refused = set(REFUSED) - (
            self.multimodal.inputs if self.multimodal else {self.main_input_name}
        )
        refuse_keywords({name: value for name, value in given.items() if name in refused})
        cache = one_cache(kwargs.pop("cache", None), kwargs.pop("past_key_values", None))
        self.check_original()
        tokens = self._take_in(inputs, kwargs)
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
        self.check_original(quickly=True)  # a callback or another thread may have changed it
        if self.ranks is not None and not self.ranks.agree(getattr(output, "sequences", output)):
            raise RuntimeError("the ranks chose different tokens: give all the same settings")
        return output

    def _take_in(self, inputs: Tensor | None, kwargs: dict[str, Any]) -> Tensor | None:
        """Check the prompts, and name their vectors in ``kwargs``. Returns their tokens."""
        images = self._take_images(kwargs)
        tokens = kwargs.get("input_ids", inputs)
        embeddings = kwargs.get("inputs_embeds")
        if images and tokens is not None and kwargs.get("attention_mask") is None:
            settings = kwargs.get("generation_config") or self.generation_config
            pad = kwargs.get("pad_token_id", settings.pad_token_id)
            if pad is not None and pad in tokens:
                raise ValueError("input_ids holds the pad id: with pictures, give attention_mask")
        if images or embeddings is not None:
            named = self._name(tokens, kwargs.get("attention_mask"), embeddings, images, [])
            tokens = named.tokens
            kwargs["named"] = named
            kwargs["attention_mask"] = named.mask.long().to(self.engine.device.name)
        elif tokens is not None:
            check_tokens(tokens, kwargs.get("attention_mask"), self.engine.bounds.vocab_size)
        return tokens

    def _take_images(self, keywords: dict[str, Any]) -> dict[str, Any]:
        """Remove the keywords that are for the towers, and return those that are set."""
        names = [name for name in keywords if self.multimodal and name in self.multimodal.inputs]
        return {name: x for name in names if (x := keywords.pop(name)) is not None}

    def _name(
        self,
        ids: Tensor | None,
        mask: Tensor | None,
        embeddings: Tensor | None,
        keywords: dict[str, Any],
        offsets: list[int],
    ) -> Named:
        """Check a call's tokens, in whichever form they come, after rows with these offsets."""
        images = self._take_images(keywords := dict(keywords))
        refuse_keywords(keywords)
        if embeddings is not None:
            for name in [*images, *["input_ids"] * (ids is not None)]:
                raise ValueError(f"{name} would be ignored beside inputs_embeds: give only one")
            return name_embeddings(self.engine, embeddings, mask, offsets)
        checked = check_tokens(ids, mask, self.engine.bounds.vocab_size)
        if self.multimodal and images:
            return name_images(self.engine, self.multimodal, *checked, images, offsets)
        return Named(*checked, NO_EMBEDDINGS)

    def _prepare_generation_config(self, *args: Any, **kwargs: Any) -> Any:
        config, model_kwargs = super()._prepare_generation_config(*args, **kwargs)
        refuse_settings(config)
        return config, model_kwargs

    def _prepare_attention_mask_for_generation(
        self, tokens: Tensor, config: GenerationConfig, model_kwargs: dict[str, Any]
    ) -> Tensor:
        """transformers takes every pad id for padding, but the model may have written some."""
        mask = super()._prepare_attention_mask_for_generation(tokens, config, model_kwargs)
        if (cache := model_kwargs.get(CACHE)) is None or cache.batch_size not in (1, len(tokens)):
            return mask
        rows = zip(tokens.cpu().numpy(), mask.cpu().numpy(), itertools.cycle(cache.rows))
        return torch.tensor(np.stack([mask_as_seen(*row) for row in rows])).to(mask)

    def _validate_model_kwargs(self, model_kwargs: dict[str, Any]) -> None:
        theirs = {k: v for k, v in model_kwargs.items() if k not in ("pins", "named")}
        super()._validate_model_kwargs(theirs)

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
        engine = self.engine
        config = kwargs["generation_config"]
        config.prefill_chunk_size = None  # the engine chunks by itself
        ours = (
            "logits_processor",
            "stopping_criteria",
            "generation_config",
            "synced_gpus",
            "streamer",
            "attention_mask",
            "logits_to_keep",
            "use_cache",
            "tokenizer",
            "pins",
            "named",
            "inputs_embeds",
            CACHE,
        )
        refuse_keywords({k: v for k, v in kwargs.items() if k not in ours and v is not None})
        copies = max(config.num_beams or 1, config.num_return_sequences or 1)
        if (named := kwargs.get("named")) is None:
            checked = check_tokens(
                input_ids, kwargs.get("attention_mask"), engine.bounds.vocab_size
            )
            named = Named(checked[0][::copies], checked[1][::copies], NO_EMBEDDINGS)
        tokens, mask, vectors = named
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
        cache = engine.cache_for(kwargs.get(CACHE), prompts, apart=copies > 1)
        engine.check_prompts(cache, prompts)
        may_end_early = any(type(c) is not MaxLengthCriteria for c in kwargs["stopping_criteria"])
        certain = 0 if may_end_early else config.max_length - input_ids.shape[1] - 1
        engine.check_length(int(mask.sum(1).max()) + certain)
        if (pins := kwargs.pop("pins", None)) is not None:
            engine.pin(cache, pins)
        for criterion in kwargs["stopping_criteria"] if isinstance(engine, RecallEngine) else ():
            if hasattr(criterion, "max_position_embeddings"):  # it would warn of the limit
                criterion.max_position_embeddings = None

        engine.begin(cache, prompts)
        if copies > 1:  # read each prompt once, up to its last token
            unseen = [p[seen:-1] for p, seen in zip(prompts, cache.seen, strict=True)]
            engine.read(cache, unseen, vectors)
            cache = cache.select_rows([row for row in range(len(tokens)) for _ in range(copies)])
        named = named._replace(tokens=tokens.repeat_interleave(copies, 0))
        kwargs |= {CACHE: cache, "named": named, "prompt_width": input_ids.shape[1]}

    def prepare_inputs_for_generation(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        **kwargs: Any,
    ) -> dict[str, Any]:
        """transformers looks for ``inputs_embeds`` here. They have been named already."""
        prompt = kwargs["named"]
        written = input_ids[:, kwargs["prompt_width"] :].cpu()
        tokens = torch.cat([prompt.tokens, written], 1)
        mask = torch.ones_like(tokens) if attention_mask is None else attention_mask
        new = _unseen(kwargs[CACHE], mask.cpu().bool())
        if (watched := kwargs.get("watched")) is not None and watched.finished is not None:
            new &= ~watched.finished[:, None]
        if written.numel():
            self.engine.bounds.check_ids(written[:, -1:][new[:, -1:]].numpy())
            self.engine.follow(kwargs[CACHE], real_rows(written[:, -1:], new[:, -1:]))
        start = int(new.any(0).int().argmax()) if new.any() else -1
        step = Named(tokens[:, start:], new[:, start:], prompt.vectors)
        return {"generating": step, "cache": kwargs[CACHE], "logits_to_keep": 1}


def _unseen(cache: Cache, mask: Tensor) -> Tensor:
    return mask & (mask.cumsum(1) > torch.tensor(cache.seen)[:, None])
