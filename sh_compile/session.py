"""Text in and text out, from an exported folder, with neither torch nor transformers."""

import itertools
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from . import generation
from .errors import check_count, import_extra
from .files import PathLike, parse_json
from .generation import Prompt, Reply, SamplingParams, Stream, Tokenizer
from .memory import release_freed_memory
from .runtime import Cache, Device, Pin, RecallEngine, check_pin

Prompts = Prompt | Sequence[Prompt]


class Session:
    """An exported folder in ONNX Runtime. Threads may share it, each with its own caches."""

    def __init__(
        self, folder: PathLike, *, threads: int | None = None, modified: bool = False
    ) -> None:
        """``modified`` accepts graphs that have been changed since the export."""
        import_extra("onnxruntime", "onnx")
        from .backends.onnx.run.runner import open_folder
        from .backends.onnx.run.sessions import check_providers, default_threads

        check_count("threads", threads := default_threads() if threads is None else threads)
        on_cpu = check_providers(None), Device(), threads
        self.engine, self.report = open_folder(folder, *on_cpu, modified)
        self.engine.check_is_decoder()
        config = parse_json(path := Path(folder, generation.GENERATION_CONFIG))
        if unknown := generation.unknown_defaults(config):
            raise ValueError(
                f"{path} sets {', '.join(unknown)}, which a Session cannot honour: take that out "
                "of the file, or use load_onnx"
            )
        self._defaults = SamplingParams.from_config(config)
        has_tokenizer = Path(folder, generation.TOKENIZER).exists()
        self.tokenizer = Tokenizer.read(folder) if has_tokenizer else None
        self._written = weakref.WeakKeyDictionary[Cache, list[Reply]]()  # the last, in each cache
        release_freed_memory()

    def new_cache(self, batch_size: int = 1, pin: Pin = 0) -> Cache:
        """An empty cache for so many sequences. Each one's first ``pin`` tokens will stay."""
        check_count("batch_size", batch_size)
        cache = self.engine.new_cache(batch_size)
        self.engine.pin(cache, check_pin(pin, batch_size))
        return cache

    def load_cache(self, path: PathLike) -> Cache:
        """Read what ``cache.save`` wrote for the same model and settings."""
        return self.engine.load_cache(path)

    def generate(self, prompts: Prompts, max_new_tokens: int | None = None, **options: Any) -> Any:
        """The reply to a text, to token ids or to chat messages; for a batch, a list of replies.

        A reply is a ``str`` that also has ``ids`` and ``ended_by``. If the folder has no
        tokenizer, it is the list of ids.

        Args:
            cache: To go on from. A prompt is still the whole history.
            pin: How many first tokens stay as they are, or a number for each row.
            per_row: For each prompt, a dictionary of its own settings.
            **options: Also any of the settings of sampling and stopping.
        """
        stream = self._stream(prompts, max_new_tokens=max_new_tokens, **options)
        for _ in stream:
            pass
        return stream.result

    def stream(self, prompts: Prompts, max_new_tokens: int | None = None, **options: Any) -> Stream:
        """As ``generate``, in pieces of text; for a batch, in pairs of a row and a piece."""
        if self.tokenizer is None:
            raise ValueError("this folder has no tokenizer.json to make text with: use generate")
        return self._stream(prompts, max_new_tokens=max_new_tokens, **options)

    def _stream(self, prompts: Prompts, **options: Any) -> Stream:
        batch, is_batch = generation.as_batch(prompts)
        return Stream(self.engine, *self._begin(batch, **options), is_batch)

    def _begin(
        self,
        prompts: Sequence[Prompt],
        cache: Cache | None = None,
        pin: Pin | None = None,
        per_row: Sequence[Mapping[str, Any]] | None = None,
        **shared: Any,
    ) -> tuple[Cache, list[Reply]]:
        """Make all checks before any work is done."""
        engine = self.engine
        rows = len(prompts)
        if per_row is not None and len(per_row) != rows:
            raise ValueError(f"per_row has {len(per_row)} entries, but there are {rows} prompts")
        pins = None if pin is None else check_pin(pin, rows)
        histories = itertools.cycle(self._histories(cache))
        replies = []
        for prompt, own in zip(prompts, per_row or [{}] * rows, strict=True):
            ids = generation.to_ids(prompt, next(histories), self.tokenizer, engine)
            settings = self._defaults.but({**shared, **own})
            replies.append(Reply(ids, settings, self.tokenizer, engine.bounds.vocab_size))

        cache = engine.cache_for(cache, [reply.prompt for reply in replies])
        if pins is not None:
            engine.pin(cache, pins)
        for number, (row, reply) in enumerate(zip(cache.rows, replies, strict=True)):
            if not isinstance(engine, RecallEngine) and not row.begins(reply.prompt):
                cache.set_rows([number], [row.emptied()])  # it cannot go back, so it starts again
        self._written[cache] = replies
        return cache, replies

    def _histories(self, cache: Cache | None) -> list[list[int]]:
        """What each row has seen, as far as that is known."""
        if cache is None:
            return [[]]
        if self.engine.check_cache(cache).layout.recall:
            return [row.text.tolist() for row in cache.rows]
        last = zip(self._written.get(cache, ()), cache.seen, strict=False)
        return [(reply.prompt.tolist() + reply.ids)[:seen] for reply, seen in last] or [[]]
