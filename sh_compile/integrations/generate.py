"""Lets transformers' ``generate`` drive an engine, and stops it where it would go wrong silently.

The loop, its logits processors and its stopping criteria stay transformers' own. Before the loop
begins, ``_begin`` has the engine prepare a cache and prefill the prompts, as our scheduler does.

An *engine* runs the compiled model on a cache of fixed size. A *pin* is the number of a sequence's
first tokens that are never evicted.
"""

import inspect
import itertools
import logging
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, MaxLengthCriteria

from ..distributed.ranks import Ranks
from ..errors import check_count
from ..generation.params import NO_GENERATION
from ..runtime import NO_EMBEDDINGS, Engine, Speculation, pin_per_row
from .decoding import Decoding
from .input_processor import InputProcessor, ProcessedInputs
from .inputs import check_tokens, one_cache, unmask_generated_pads, unpadded_rows
from .refusals import REFUSED, refuse_keywords, refuse_settings

# The keyword under which this version of transformers passes a cache around.
_PARAMETERS = inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
CACHE = "cache" if "cache" in _PARAMETERS else "past_key_values"
# The parameters of transformers' `generate` after `self` and `inputs`.
_POSITIONAL_ARGUMENTS = list(inspect.signature(GenerationMixin.generate).parameters)[2:]

# What `generate` adds to the keywords, for `_begin`.
_OUR_KEYWORDS = "pins", "processed_inputs", "longest_draft"
# All that `_begin` expects. Any other keyword would be ignored, so it is refused.
_KNOWN_KEYWORDS = (
    "logits_processor", "stopping_criteria", "generation_config", "synced_gpus", "streamer",
    "attention_mask", "logits_to_keep", "use_cache", "tokenizer", "inputs_embeds", CACHE,
    *_OUR_KEYWORDS,
)  # fmt: skip


class BudgetedGenerationMixin(GenerationMixin):
    """``generate`` for a model that has an engine in place of layers."""

    engine: Engine
    ranks: Ranks | None
    input_processor: InputProcessor

    @torch.compiler.disable
    def generate(self, inputs: Tensor | None = None, *args: Any, **kwargs: Any) -> Any:
        """Generate as in transformers. A ``cache`` is continued; give the whole history with it.

        ``pin`` is the number of first tokens that are never evicted, or one number for each row.
        """
        if reason := getattr(self.generation_config, NO_GENERATION, None):
            raise ValueError(reason)
        multimodal = self.input_processor.multimodal
        refused = set(REFUSED) - (multimodal.inputs if multimodal else {self.main_input_name})
        given = dict(zip(_POSITIONAL_ARGUMENTS, args, strict=False)) | kwargs
        refuse_keywords({name: value for name, value in given.items() if name in refused})
        cache = one_cache(kwargs.pop("cache", None), kwargs.pop("past_key_values", None))
        self.engine.watch.check_fully()
        weights_version = self.engine.weights.changes()
        tokens = self._process_prompts(inputs, kwargs)
        if cache is not None:
            kwargs[CACHE] = self.engine.check_cache(cache)
        pin = kwargs.pop("pin", None)
        if pin is not None:
            kwargs["pins"] = pin_per_row(pin, 1 if tokens is None else len(tokens))

        def applies_to_us(record: logging.LogRecord) -> bool:  # padding may be on either side
            return "right-padding was detected" not in record.getMessage()

        logger = logging.getLogger(GenerationMixin.__module__)
        logger.addFilter(applies_to_us)
        try:
            with self.engine.runner.running():
                output = super().generate(inputs, *args, **kwargs)
        finally:
            logger.removeFilter(applies_to_us)
        self.engine.watch.check_quickly()  # a callback or another thread may have changed the model
        if self.engine.weights.changes() != weights_version:
            raise ValueError("the model's weights have changed while generate was running")
        if self.ranks is not None and not self.ranks.agree(getattr(output, "sequences", output)):
            raise RuntimeError("the ranks chose different tokens: give all the same settings")
        return output

    def _process_prompts(self, inputs: Tensor | None, kwargs: dict[str, Any]) -> Tensor | None:
        """Check the prompts, and return their tokens.

        Images, audio and embeddings are processed now, and go on in ``kwargs``.
        """
        media = self.input_processor.pop_media(kwargs)
        tokens = kwargs.get("input_ids", inputs)
        mask = kwargs.get("attention_mask")
        embeddings = kwargs.get("inputs_embeds")
        if not media and embeddings is None:
            if tokens is not None:
                check_tokens(tokens, mask, self.engine.bounds.vocab_size)
            return tokens
        if media and tokens is not None and mask is None:
            config = kwargs.get("generation_config") or self.generation_config
            pad_id = kwargs.get("pad_token_id", config.pad_token_id)
            if pad_id is not None and pad_id in tokens:
                raise ValueError("input_ids holds the pad id: with images, give attention_mask")
        processed = self.input_processor.process(
            tokens, mask, inputs_embeds=embeddings, keywords=media
        )
        kwargs["processed_inputs"] = processed
        kwargs["attention_mask"] = processed.mask.long().to(self.engine.device.name)
        return processed.tokens

    # The hooks of transformers' GenerationMixin, in the order in which it calls them.

    def _prepare_generation_config(self, *args: Any, **kwargs: Any) -> Any:
        config, model_kwargs = super()._prepare_generation_config(*args, **kwargs)
        # Our drafts lie under transformers' plain loop, so its own assisted one must not start.
        if config.prompt_lookup_num_tokens is not None:
            check_count("prompt_lookup_num_tokens", config.prompt_lookup_num_tokens, least=0)
            model_kwargs["longest_draft"] = config.prompt_lookup_num_tokens
            config.prompt_lookup_num_tokens = None
        refuse_settings(config)
        return config, model_kwargs

    def _validate_model_kwargs(self, model_kwargs: dict[str, Any]) -> None:
        theirs = {name: x for name, x in model_kwargs.items() if name not in _OUR_KEYWORDS}
        super()._validate_model_kwargs(theirs)

    def _prepare_attention_mask_for_generation(
        self, tokens: Tensor, config: GenerationConfig, model_kwargs: dict[str, Any]
    ) -> Tensor:
        """transformers takes every pad id for padding, but the model may have generated some."""
        mask = super()._prepare_attention_mask_for_generation(tokens, config, model_kwargs)
        cache = model_kwargs.get(CACHE)
        if cache is None or cache.batch_size not in (1, len(tokens)):
            return mask
        rows = zip(tokens.cpu().numpy(), mask.cpu().numpy(), itertools.cycle(cache.sequences))
        return torch.from_numpy(np.stack([unmask_generated_pads(*row) for row in rows])).to(mask)

    def _prepare_generated_length(self, *args: Any, **kwargs: Any) -> GenerationConfig:
        """With recall, keep transformers from cutting a default length to the position limit.

        A sequence then restarts at that limit, and so may have any length.
        """
        config = kwargs.get("generation_config") or args[0]
        if self.engine.recaller is not None and config.max_new_tokens is None:
            if kwargs.get("has_default_max_length"):
                config.max_new_tokens = config.max_length
        return super()._prepare_generated_length(*args, **kwargs)

    def _prepare_cache_for_generation(self, *args: Any, **kwargs: Any) -> None:
        """Keep transformers from making a cache of its own. ``_begin`` makes ours."""

    def _sample(self, input_ids: Tensor, **kwargs: Any) -> Any:
        speculation = _speculation(input_ids, kwargs)
        decoding = self._begin(input_ids, kwargs)
        kwargs["stopping_criteria"] = decoding.watch(kwargs["stopping_criteria"])
        with decoding.drafting(speculation):
            return super()._sample(input_ids, **kwargs)

    def _beam_search(self, input_ids: Tensor, **kwargs: Any) -> Any:
        kwargs.pop("longest_draft", None)  # as in transformers, beams get no drafts
        self._begin(input_ids, kwargs)
        return super()._beam_search(input_ids, **kwargs)

    def prepare_inputs_for_generation(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        **kwargs: Any,
    ) -> dict[str, Any]:
        """Return the arguments of ``forward`` for one step.

        transformers inspects this signature to see which inputs the model takes.
        """
        return {"input_ids": input_ids, "decoding": kwargs["decoding"]}

    # Our own methods, which `_sample` and `_beam_search` call before transformers' loop.

    def _begin(self, input_ids: Tensor, kwargs: dict[str, Any]) -> Decoding:
        """Make all checks, then prefill the prompts, and put the cache into the loop's ``kwargs``.

        For beams or several samples, transformers has repeated each row of ``input_ids``.
        """
        unknown = {name: x for name, x in kwargs.items() if name not in _KNOWN_KEYWORDS}
        refuse_keywords({name: value for name, value in unknown.items() if value is not None})
        engine = self.engine
        config = kwargs["generation_config"]
        config.prefill_chunk_size = None  # the engine chunks by itself
        copies = max(config.num_beams or 1, config.num_return_sequences or 1)
        processed = self._distinct_prompts(input_ids, kwargs, copies)
        prompts = unpadded_rows(processed.tokens, processed.mask)
        for row, prompt in enumerate(prompts):
            if not len(prompt):
                raise ValueError(
                    f"the prompt is empty: attention_mask hides every token of row {row}"
                )
        if self.ranks is not None:
            if not self.ranks.agree(processed.tokens.masked_fill(~processed.mask, -1)):
                raise ValueError("the ranks were given different prompts")
            self.ranks.share_random_state()

        criteria = kwargs["stopping_criteria"]
        may_end_early = any(type(criterion) is not MaxLengthCriteria for criterion in criteria)
        cache = engine.prepare(
            kwargs.get(CACHE),
            prompts,
            pins=kwargs.pop("pins", None),
            copy=copies > 1,
            min_new_tokens=1 if may_end_early else config.max_length - input_ids.shape[1],
        )
        if engine.recaller is not None:
            for criterion in criteria:
                if hasattr(criterion, "max_position_embeddings"):  # it would warn of the limit
                    criterion.max_position_embeddings = None

        logits = engine.prefill(cache, prompts, processed.embeddings)
        if copies > 1:
            cache = cache.select_rows([row for row in range(len(prompts)) for _ in range(copies)])
            logits = logits.repeat_interleave(copies, 0)
        decoding = Decoding(engine, cache, logits)
        kwargs.pop("attention_mask", None)  # which transformers would copy at every token
        kwargs.update({CACHE: cache, "decoding": decoding})
        return decoding

    def _distinct_prompts(
        self, input_ids: Tensor, kwargs: dict[str, Any], copies: int
    ) -> ProcessedInputs:
        """Return the prompts as the user gave them, before each was repeated ``copies`` times."""
        processed = kwargs.pop("processed_inputs", None)
        if processed is None:
            vocab_size = self.engine.bounds.vocab_size
            tokens, mask = check_tokens(input_ids, kwargs.get("attention_mask"), vocab_size)
            processed = ProcessedInputs(tokens[::copies], mask[::copies], NO_EMBEDDINGS)
        if processed.mask.shape != processed.tokens.shape:
            raise ValueError(
                "generate needs the whole history, with an attention_mask of its shape"
            )
        return processed


def _speculation(input_ids: Tensor, kwargs: dict[str, Any]) -> Speculation | None:
    """Return the drafts that ``prompt_lookup_num_tokens`` asks for, if there is just one row.

    transformers' loop takes a token of every row at a time, so no row of a batch could run ahead.
    """
    longest_draft = kwargs.pop("longest_draft", 0)
    if not longest_draft or len(input_ids) > 1:
        return None
    config = kwargs["generation_config"]
    end_ids = [] if config._eos_token_tensor is None else config._eos_token_tensor.tolist()
    return Speculation(config.max_length - input_ids.shape[1], end_ids, longest_draft)
