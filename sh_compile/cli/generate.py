"""``sh-compile generate``: stream a continuation, or hold a conversation."""

import sys
from argparse import Namespace

import numpy as np

from ..progress import say
from ..report import describe_saving, format_bytes
from ..runtime import Cache
from .chat import chat, joined, opening
from .conversation import Conversation
from .hosts import open_host
from .text import read_text


def run(args: Namespace) -> None:
    if args.prompt is None and args.prompt_file is None and not args.chat:
        raise ValueError("give --prompt, --prompt-file or --chat")
    if args.prompt == "":
        raise ValueError("the prompt is empty")
    with open_host(args) as host:
        text = args.prompt_file and host.share(lambda: read_text(args.prompt_file))
        text = text or ""
        prompt = args.prompt or ""
        tokenizer = host.tokenizer()
        if args.chat:
            messages, pin = opening(tokenizer, args.system)
            conversation = Conversation(host.engine(), host.writer(), tokenizer, pin)
            chat(conversation, messages, text, prompt, lambda: host.share(sys.stdin.readline))
        else:
            system = f"{args.system}\n\n" if args.system else ""
            pin = len(tokenizer.encode(system)) if system else 0
            conversation = Conversation(host.engine(), host.writer(), tokenizer, pin)
            check = conversation.engine.check_length
            conversation.reply(tokenizer.encode(system + joined(text, prompt), check=check))
        say(summary(conversation.cache))


def summary(cache: Cache) -> str:
    seen = cache.seen[0]
    layout = cache.layout
    sites = (cache.device.to_numpy(cache.positions(site)) for site in range(len(layout.sites)))
    kept = round(float(np.concatenate([(held[0] >= 0).sum(1) for held in sites]).mean()))
    full = layout.full_cache_bytes(seen)
    return (
        f"tokens: {seen} seen, {kept} kept, {seen - kept} evicted (mean over heads)\n"
        f"cache: {format_bytes(cache.nbytes)}; the full cache would take {format_bytes(full)} "
        f"({describe_saving(cache.nbytes, full)})"
    )
