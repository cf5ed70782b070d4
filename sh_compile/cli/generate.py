"""``sh-compile generate``: stream a continuation, or hold a conversation."""

import contextlib
from argparse import Namespace

import torch

from ..integrations.model import BudgetedModel
from ..report import describe_saving, format_bytes
from ..runtime import Cache
from . import models, parallel
from .chat import chat, joined, opening
from .conversation import Conversation
from .display import say
from .text import read_text


def run(args: Namespace) -> None:
    if args.prompt is None and args.prompt_file is None and not args.chat:
        raise ValueError("give --prompt, --prompt-file or --chat")
    if args.prompt == "":
        raise ValueError("the prompt is empty")
    with parallel.joined(args) if args.tensor_parallel else contextlib.nullcontext():
        text = args.prompt_file and parallel.on_first_rank(lambda: read_text(args.prompt_file))
        text, prompt = text or "", args.prompt or ""
        tokenizer = models.load_tokenizer_early(args)
        messages, pin = opening(tokenizer, args.system) if args.chat else ([], 0)
        lm = _load(args)
        if args.seed is not None:
            torch.manual_seed(args.seed)
        if args.chat:
            chat(conversation := Conversation(lm, tokenizer, args, pin), messages, text, prompt)
        else:
            system = f"{args.system}\n\n" if args.system else ""
            pin = len(tokenizer.encode(system)) if system else 0
            conversation = Conversation(lm, tokenizer, args, pin)
            conversation.reply(conversation.encode(system + joined(text, prompt)))
        say(summary(lm, conversation.cache))


def _load(args: Namespace) -> BudgetedModel:
    if models.is_exported(args.model):
        return models.load_exported(args)
    load = parallel.load_sharded if args.tensor_parallel else models.load_transformed
    return load(args, models.settings_of(args))


def summary(lm: BudgetedModel, cache: Cache) -> str:
    seen, layout = cache.seen[0], lm.engine.layout
    held = [(cache.positions(site)[0] >= 0).sum(1) for site in range(len(layout.sites))]
    kept, full = round(float(torch.cat(held).float().mean())), layout.full_cache_bytes(seen)
    return (
        f"tokens: {seen} seen, {kept} kept, {seen - kept} evicted (mean over heads)\n"
        f"cache: {format_bytes(cache.nbytes)}; the full cache would take {format_bytes(full)} "
        f"({describe_saving(cache.nbytes, full)})"
    )
