"""``sh-compile generate``: stream a continuation, or hold a conversation."""

import contextlib
import re
import sys
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import torch
from transformers import TextStreamer

from ..integrations.model import BudgetedModel
from ..report import describe_saving, format_bytes
from ..runtime import Cache
from . import models, parallel
from .display import is_speaker, say, stage
from .text import read_text

CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def run(args: Namespace) -> None:
    if args.prompt is None and args.prompt_file is None and not args.chat:
        raise ValueError("give --prompt, --prompt-file or --chat")
    if args.prompt == "":
        raise ValueError("the prompt is empty")
    with parallel.joined(args) if args.tensor_parallel else contextlib.nullcontext():
        prompt = args.prompt
        if args.prompt_file is not None:
            prompt = parallel.on_first_rank(lambda: read_text(args.prompt_file))
        lm, tokenizer = _load(args), models.load_tokenizer(args)
        if args.seed is not None:
            torch.manual_seed(args.seed)
        conversation = Conversation(lm, tokenizer, args)
        if args.chat:
            _chat(conversation, prompt)
        else:
            conversation.reply(tokenizer.encode(prompt, verbose=False))
        say(summary(lm, conversation.cache))


def _load(args: Namespace) -> BudgetedModel:
    if models.is_exported(args.model):
        return models.load_exported(args)
    load = parallel.load_sharded if args.tensor_parallel else models.load_transformed
    return load(args, models.settings_of(args))


class Conversation:
    """A cache, and the tokens that have gone through it."""

    def __init__(self, lm: BudgetedModel, tokenizer: Any, args: Namespace) -> None:
        self.lm, self.tokenizer, self.cache = lm, tokenizer, lm.new_cache()
        self.history: list[int] = []
        self.options: dict[str, Any] = {"max_new_tokens": args.max_new_tokens}
        if args.temperature == 0:
            self.options["do_sample"] = False
        elif args.temperature is not None or args.top_p is not None:
            given = {"temperature": args.temperature, "top_p": args.top_p}
            self.options |= {"do_sample": True} | {k: v for k, v in given.items() if v is not None}
        if lm.generation_config.pad_token_id is None:
            self.options["pad_token_id"] = tokenizer.eos_token_id

    def reply(self, history: list[int]) -> str:
        """Stream and return what follows the whole history."""
        tokens, start = torch.tensor([history], dtype=torch.int64), self.cache.seen[0]
        with contextlib.ExitStack() as waiting:
            compiles = "" if self.history or self.lm.graph_module is None else "Compiling, and "
            title = f"{compiles}reading {len(history) - start} tokens".capitalize()
            advance = waiting.enter_context(stage(title))

            def on_step() -> None:
                advance(self.cache.seen[0] - start, len(history) - start)
                if self.cache.seen[0] > len(history):  # decoding has been compiled too
                    waiting.close()

            with self.cache.after_each_step(on_step):
                self.history = self.lm.generate(
                    tokens, attention_mask=torch.ones_like(tokens), cache=self.cache, num_beams=1,
                    streamer=_Streamer(self.tokenizer, waiting), **self.options,
                )[0].tolist()  # fmt: skip
        return self.tokenizer.decode(self.history[len(history) :], skip_special_tokens=True)

    def extended(self, text: str) -> list[int]:
        """The tokens of a whole conversation, beginning with those that the cache has seen."""
        past = self.tokenizer.decode(self.history, clean_up_tokenization_spaces=False)
        if not text.startswith(past):  # the template has rewritten an earlier turn
            self.history, self.cache, past = [], self.lm.new_cache(), ""
        new = self.tokenizer.encode(text[len(past) :], add_special_tokens=False, verbose=False)
        return self.history + new


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: Any, waiting: contextlib.ExitStack) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.waiting = waiting

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        if is_speaker() and (text or stream_end):
            self.waiting.close()
            if sys.stdout.isatty():  # a model must not be able to drive the terminal
                text = CONTROLS.sub("\ufffd", text)
            encoding = sys.stdout.encoding or "utf-8"
            printable = text.encode(encoding, "replace").decode(encoding)
            print(printable, end="\n" * stream_end, flush=True)


def _chat(conversation: Conversation, first: str | None) -> None:
    tokenizer, messages = conversation.tokenizer, []
    if not tokenizer.chat_template:
        raise ValueError("--chat needs a chat template, and this model's tokenizer has none")
    for turn in _turns(first):
        messages.append({"role": "user", "content": turn})
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        reply = conversation.reply(conversation.extended(text))
        messages.append({"role": "assistant", "content": reply})


def _turns(first: str | None) -> Iterator[str]:
    if first is not None:
        yield first
    while True:
        if sys.stdin.isatty() and is_speaker():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := parallel.on_first_rank(sys.stdin.readline)):
            return
        if line.strip():
            yield line.strip()


def summary(lm: BudgetedModel, cache: Cache) -> str:
    seen, layout = cache.seen[0], lm.engine.layout
    held = [(cache.positions(site)[0] >= 0).sum(1) for site in range(len(layout.sites))]
    kept, full = round(float(torch.cat(held).float().mean())), layout.full_cache_bytes(seen)
    return (
        f"tokens: {seen} seen, {kept} kept, {seen - kept} evicted (mean over heads)\n"
        f"cache: {format_bytes(cache.nbytes)}; the full cache would take {format_bytes(full)} "
        f"({describe_saving(cache.nbytes, full)})"
    )
