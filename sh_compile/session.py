"""Text in and text out. An exported folder runs with neither torch nor transformers."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from . import runtime
from .errors import check_count
from .files import PathLike
from .generation import (
    CHAT_OPTIONS,
    GENERATION_CONFIG,
    ChatOptions,
    FixedBatch,
    Prompt,
    PromptLogprobs,
    PromptScorer,
    Request,
    Scheduler,
    Stream,
    as_batch,
    fitting_pin,
    is_chat,
    system_prefix_length,
    to_ids,
)
from .loading import COMPILE_OPTIONS, LoadOptions, open_model
from .runtime import Cache, Pin, pin_per_row

Prompts = Prompt | Sequence[Prompt]


class Session:
    """Generates replies to texts and chats. Threads may share it, each with its own caches."""

    def __init__(
        self,
        folder: PathLike,
        *,
        device: str = "cpu",
        threads: int | None = None,
        modified: bool = False,
        dtype: str | None = None,
        trust_remote_code: bool = False,
        trust_native: bool = False,
        **compile_options: Any,
    ) -> None:
        """Open an exported or saved folder, or compile a model from the hub or from its folder.

        Args:
            device: ``"cpu"``, or a GPU such as ``"cuda"``, which needs torch.
            threads: ONNX Runtime's, for an export on a CPU; by default one for each physical core.
            modified: Accept an export whose graphs have been changed.
            dtype: In which an original model is loaded; ``"float32"`` by default.
            trust_remote_code: Run a hub model's own Python code.
            trust_native: Run a saved folder's native libraries even if you have not built them.
            **compile_options: For an original model, ``budget`` and the like, as in ``transform``.
        """
        unknown = sorted(set(compile_options) - set(COMPILE_OPTIONS))
        if unknown:
            raise ValueError(f"unknown option {unknown[0]!r} of a Session")
        options = LoadOptions(
            device=str(device),
            dtype=dtype,
            threads=threads,
            modified=modified,
            trust_remote_code=trust_remote_code,
            trust_native=trust_native,
            compile_options={name: x for name, x in compile_options.items() if x is not None},
        )
        model = open_model(folder, options)
        if model.unapplied_settings:
            raise ValueError(
                f"the {GENERATION_CONFIG} of {folder} sets {', '.join(model.unapplied_settings)}, "
                "which a Session cannot honour: use sh_compile.load or transform, and its generate"
            )
        self.engine = model.engine
        self.report = model.report
        self.tokenizer = model.tokenizer
        self._replies = model.reply_factory
        self._defaults = model.default_params()

    def new_cache(self, batch_size: int = 1, pin: Pin = 0) -> Cache:
        """Return an empty cache for so many sequences. Each one's first ``pin`` tokens stay."""
        check_count("batch_size", batch_size)
        return self.engine.new_cache(batch_size, pin_per_row(pin, batch_size))

    def load_cache(self, path: PathLike) -> Cache:
        """Read what ``cache.save`` wrote for the same model and settings."""
        return self.engine.load_cache(path)

    def generate(self, prompts: Prompts, max_new_tokens: int | None = None, **options: Any) -> Any:
        """Return the reply to a text, to token ids or to chat messages; for a batch, a list.

        A reply is a ``str`` that also has ``reasoning``, ``tool_calls``, ``message``, ``ids``,
        ``ended_by``, ``evicted``, ``recalled``, ``drafted`` and ``accepted``. If the model has no
        tokenizer, it is a list of ids with the last six.

        Args:
            cache: To go on from. A prompt is still the whole history.
            pin: How many first tokens are never evicted, or a number for each row. By default
                those of a new chat's system messages, and of the tools' definitions.
            per_row: For each prompt, a dictionary of its own settings.
            speculate: False to verify no drafts from the text.
            **options: Also any of the settings of sampling and stopping, and ``tools``,
                ``tool_choice``, ``parallel_tool_calls``, ``response_format``,
                ``chat_template_kwargs`` and ``reasoning_effort``, as in OpenAI's API.
        """
        stream = self._start(prompts, max_new_tokens=max_new_tokens, **options)
        for _ in stream:
            pass
        return stream.result

    def stream(self, prompts: Prompts, max_new_tokens: int | None = None, **options: Any) -> Stream:
        """Like ``generate``, but yield pieces of text; for a batch, pairs of a row and a piece."""
        if self.tokenizer is None:
            raise ValueError("this folder has no tokenizer.json to make text with: use generate")
        return self._start(prompts, max_new_tokens=max_new_tokens, **options)

    def score(self, prompt: Prompt, alternatives: int = 0) -> PromptLogprobs:
        """Return the log-probability of each token but the first, and of the likeliest there.

        The result has ``ids`` and ``values``, both [tokens - 1, 1 + alternatives]. Column 0 is the
        prompt's own token.
        """
        check_count("alternatives", alternatives, least=0)
        ids = to_ids(prompt, self.tokenizer, self.engine)
        scorer = PromptScorer(self.engine, self.engine.new_cache(1), ids, alternatives)
        while scorer.step():
            pass
        return scorer.result

    def _start(
        self,
        prompts: Prompts,
        *,
        cache: Cache | None = None,
        pin: Pin | None = None,
        per_row: Sequence[Mapping[str, Any]] | None = None,
        **settings: Any,
    ) -> Stream:
        """Make all checks, and return a stream that has done no work yet."""
        batch, is_batch = as_batch(prompts)
        if per_row is None:
            per_row = [{}] * len(batch)
        if len(per_row) != len(batch):
            raise ValueError(
                f"per_row has {len(per_row)} entries, but there are {len(batch)} prompts"
            )
        is_callers = cache is not None
        if cache is None:
            cache = self.engine.new_cache(len(batch))
        self.engine.check_cache_for_prompts(cache, len(batch))
        sequences = list(itertools.islice(itertools.cycle(cache.sequences), len(batch)))
        pins = None if pin is None else pin_per_row(pin, len(batch))
        if pins is not None:
            self.engine.limits.check_pins(pins)

        rows = FixedBatch(self.engine, cache, is_callers=is_callers)
        scheduler = Scheduler(self.engine, rows, self._replies)
        for row, (prompt, cached) in enumerate(zip(batch, sequences, strict=True)):
            own_pin = None if pins is None else pins[row]
            own_settings = {**settings, **per_row[row]}
            scheduler.add(self._request(row, prompt, own_settings, cached=cached, pin=own_pin))
        return Stream(scheduler, is_batch=is_batch, has_text=self.tokenizer is not None)

    def _request(
        self,
        row: int,
        prompt: Any,
        settings: dict[str, Any],
        *,
        cached: runtime.Sequence,
        pin: int | None,
    ) -> Request:
        """Check one row's prompt and settings. ``cached`` is what its row of the cache holds."""
        options = ChatOptions.checked(**{name: settings.pop(name, None) for name in CHAT_OPTIONS})
        ids = to_ids(prompt, self.tokenizer, self.engine, cached, options=options)
        params = self._defaults.updated(settings)
        self._replies.check(params)
        if pin is None:
            pin = cached.pinned
            # Another pin empties a row that has evicted, so a used row keeps its own if it can.
            if is_chat(prompt) and (options.tools or not (cached.seen or cached.pinned)):
                assert self.tokenizer is not None
                length = system_prefix_length(prompt, ids, self.tokenizer, options)
                pin = max(pin, fitting_pin(length, self.engine))
        return Request(
            id=0,
            prompt=ids,
            choices={row: params},
            pin=pin,
            is_chat=is_chat(prompt),
            output_format=self._replies.formats.for_request(
                ids, options, params, is_chat=is_chat(prompt)
            ),
        )
