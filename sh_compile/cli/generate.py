"""``sh-compile generate``: stream a continuation, or hold a conversation."""

import json
import secrets
import sys
from argparse import Namespace
from typing import Any

import numpy as np

from ..generation import ChatOptions, Message, SamplingParams
from ..loading import LoadedModel, TokenizerNeed, open_model
from ..progress import say
from ..report import describe_saving, format_bytes
from ..runtime import Cache
from .chat import Chat, paragraphs
from .conversation import Conversation
from .options import load_options
from .processes import join_processes
from .text import read_text


def run(args: Namespace) -> None:
    if args.prompt is None and args.prompt_file is None and not args.chat:
        raise ValueError("give --prompt, --prompt-file or --chat")
    if args.prompt == "":
        raise ValueError("the prompt is empty")
    prompt = args.prompt or ""
    options = _chat_options(args)
    with join_processes(args) as processes:
        file_text = ""
        if args.prompt_file:
            file_text = processes.read_input(lambda: read_text(args.prompt_file))
        need = TokenizerNeed.CHAT if args.chat else TokenizerNeed.TEXT
        model = open_model(args.model, load_options(args), need)
        tokenizer = model.tokenizer
        assert tokenizer is not None
        params = _sampling_params(args, model)
        seed = processes.broadcast(secrets.randbits(64) if args.seed is None else args.seed)

        conversation = Conversation(model, params, seed=seed)
        if args.chat:
            system: list[Message] = []
            if args.system:
                system = [{"role": "system", "content": args.system}]
            chat = Chat(conversation, system, options)
            if file_text or prompt:
                chat.add_turn(prompt, attachment=file_text)
            chat.run(lambda: processes.read_input(sys.stdin.readline))
        else:
            opening = f"{args.system}\n\n" if args.system else ""
            system_length = len(tokenizer.encode(opening)) if opening else 0
            text = opening + paragraphs(file_text, prompt)
            ids = tokenizer.encode(text, check=model.engine.limits.check_length)
            conversation.reply(ids, options, system_length=system_length)
        say(summary(conversation.cache))


def _chat_options(args: Namespace) -> ChatOptions:
    """Read the schema, the tools and the template's variables that the arguments name."""
    if not args.chat and (args.tools or args.chat_template_kwargs):
        raise ValueError("--tools and --chat-template-kwargs need --chat")
    given: dict[str, Any] = {"tool_choice": args.tool_choice}
    if args.tool_choice not in (None, "auto", "required", "none"):
        given["tool_choice"] = {"type": "function", "function": {"name": args.tool_choice}}
    if args.tools:
        given["tools"] = _parse_json(read_text(args.tools), args.tools)
    if args.json_schema:
        schema = _parse_json(read_text(args.json_schema), args.json_schema)
        given["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
    if args.chat_template_kwargs:
        flag = "--chat-template-kwargs"
        given["chat_template_kwargs"] = _parse_json(args.chat_template_kwargs, flag)
    return ChatOptions.checked(**given)


def _parse_json(text: str, source: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise ValueError(f"{source} is not valid JSON: {error}") from None


def _sampling_params(args: Namespace, model: LoadedModel) -> SamplingParams:
    """Return the model's own settings, with those that the arguments change."""
    given = {name: getattr(args, name) for name in ("max_new_tokens", "temperature", "top_p")}
    params = model.default_params().updated(given | {"speculate": args.speculate})
    model.reply_factory.check(params)
    return params


def summary(cache: Cache) -> str:
    """Describe how many tokens the cache's only row has seen and kept, and the memory saved."""
    seen = cache.seen[0]
    kept_by_head = []
    for site in range(len(cache.layout.sites)):
        positions = cache.device.to_numpy(cache.positions(site))[0]
        kept_by_head.extend((positions >= 0).sum(1))
    kept = round(float(np.mean(kept_by_head)))
    full = cache.layout.full_cache_bytes(seen)
    return (
        f"tokens: {seen} seen, {kept} kept, {seen - kept} evicted (mean over heads)\n"
        f"cache: {format_bytes(cache.nbytes)}; the full cache would take {format_bytes(full)} "
        f"({describe_saving(cache.nbytes, full)})"
    )
