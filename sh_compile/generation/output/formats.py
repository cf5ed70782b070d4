"""Settles how the replies to a request are parsed and constrained. All refusals happen here."""

import functools
import json
import threading
from collections.abc import Mapping

import numpy as np

from ..chat_options import ChatOptions
from ..params import SamplingParams
from ..template import ChatTemplate
from ..tokenizer import Tokenizer
from .constraint import Grammars
from .grammar import GrammarWriter
from .learning import learn_syntax
from .literals import MARK, first_marker, without_spaces
from .schemas import Schema
from .syntax import JsonArguments, OutputFormat, Syntax

PROMPT_END = 48  # so many last tokens of a prompt show what its template has opened for the reply


class OutputFormats:
    """Makes each request's ``OutputFormat``, for one model. Threads may share it."""

    def __init__(self, tokenizer: Tokenizer | None, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._syntaxes: dict[ChatTemplate, Syntax] = {}
        self._grammars: Grammars | None = None
        self._lock = threading.Lock()

    @property
    def grammars(self) -> Grammars:
        """They are set up on first use, which takes about a second for a large vocabulary."""
        with self._lock:
            if self._grammars is None:
                self._grammars = Grammars(self._required_tokenizer, self._vocab_size)
            return self._grammars

    def syntax(self, options: ChatOptions) -> Syntax:
        """Return the syntax of the chat template that a request with these options gets."""
        tokenizer = self._required_tokenizer
        template = tokenizer.template_for(options)
        if template not in self._syntaxes:
            self._syntaxes[template] = learn_syntax(template, tokenizer.special_ids)
        return self._syntaxes[template]

    def for_request(
        self,
        prompt: np.ndarray,
        options: ChatOptions,
        params: SamplingParams,
        *,
        is_chat: bool,
        cache_salt: str = "",
    ) -> OutputFormat:
        """Return the format of the replies to a prompt, or raise a ``ValueError``.

        Requests share a compiled grammar only if they have the same ``cache_salt``, so that the
        time of one tells nothing of another client's schemas.
        """
        syntax = self.syntax(options) if is_chat else Syntax()
        tools = {x["name"]: x["parameters"] for x in options.callable_functions}
        if tools:
            _check_can_call(syntax, params)
        prompt_end = self._marked_end(prompt, syntax) if is_chat else ""
        grammar = self._grammar(syntax, options, params, prompt_end)
        if grammar is not None:
            grammar += f"\n// {json.dumps(cache_salt)}"
            fields = ["response_format"] * (options.schema is not None) + ["tools"] * bool(
                options.tools
            )
            try:
                if not params.eos_token_id:
                    raise ValueError("the reply has no end-of-sequence token to end with")
                self.grammars.new_matcher(grammar)
            except ValueError as error:
                raise ValueError(f"{' or '.join(fields)} cannot be enforced: {error}") from None
        return OutputFormat(syntax, _ends_with(prompt_end, syntax.reasoning_open), tools, grammar)

    def _grammar(
        self, syntax: Syntax, options: ChatOptions, params: SamplingParams, prompt_end: str
    ) -> str | None:
        """Return the grammar of a request's replies, or None if they may be any text."""
        writer = GrammarWriter(syntax, params.eos_token_id)
        is_parallel = options.parallel_tool_calls
        is_forced = options.tool_choice == "required"
        tools = _guided_tools(syntax, options)
        if options.schema is None and not is_forced:
            if not tools and not _bars_calls(syntax, options):
                return None
            controls = (x for x in self._required_tokenizer.controls.ids if x < self._vocab_size)
            return writer.finish(writer.text_or_calls(tools, controls, is_parallel=is_parallel))

        answers = []
        if options.schema is not None and not is_forced:
            is_open = _ends_with(prompt_end, syntax.content_open)
            opening = "" if is_open else writer.literal(syntax.content_open)
            answers.append(f"{opening} {writer.json(options.schema)}")
        if tools:
            answers.append(writer.calls(tools, is_parallel=is_parallel))
        reasoning = writer.reasoning(
            is_open=_ends_with(prompt_end, syntax.reasoning_open),
            may_open=not _has_closed_reasoning(prompt_end, syntax),
        )
        return writer.finish(f"{reasoning} ({' | '.join(answers)})")

    def _marked_end(self, prompt: np.ndarray, syntax: Syntax) -> str:
        """Return the text of a prompt's last tokens, with marks for the control tokens."""
        tokenizer = self._required_tokenizer
        pieces = []
        for token in prompt[-PROMPT_END:].tolist():
            pieces.append(syntax.marks.of(token) or tokenizer.token_text(token))
        return "".join(pieces)

    @functools.cached_property
    def _required_tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise ValueError("it needs a tokenizer, and this folder has none")
        return self._tokenizer


def _guided_tools(syntax: Syntax, options: ChatOptions) -> Mapping[str, Schema | None]:
    """Return the tools that the grammar has, each with the schema that it is held to, or None.

    A call that the model makes of its own accord is held to its schema if the tool is ``strict``.
    Otherwise it is only kept well-formed, where that cannot disturb an ordinary answer.
    """
    functions = options.callable_functions
    if not functions:
        return {}
    assert syntax.calls is not None
    is_forced = options.tool_choice == "required"
    is_needed = (
        is_forced
        or options.schema is not None
        or not options.parallel_tool_calls
        or any(function.get("strict") for function in functions)
    )
    if not isinstance(syntax.calls.arguments, JsonArguments):  # only a schema describes those
        return {x["name"]: x["parameters"] for x in functions} if is_needed else {}
    if not is_needed and not syntax.calls.is_distinct:
        return {}
    return {x["name"]: x["parameters"] if is_forced or x.get("strict") else None for x in functions}


def _bars_calls(syntax: Syntax, options: ChatOptions) -> bool:
    """Whether the model sees tools that it may not call, and a token could be barred to stop it."""
    if not options.tools or options.tool_choice != "none" or syntax.calls is None:
        return False
    return bool(MARK.match(syntax.calls.trigger[-1]))


def _check_can_call(syntax: Syntax, params: SamplingParams) -> None:
    if syntax.calls is None:
        raise ValueError(f"tools cannot be called: {syntax.why_no_calls}")
    for token in map(syntax.marks.token, MARK.findall(syntax.calls.open)):
        if token.id in params.eos_token_id:
            raise ValueError(
                f"tools cannot be called: this model's calls begin with {token.text}, which also "
                "ends its reply"
            )


def _has_closed_reasoning(prompt_end: str, syntax: Syntax) -> bool:
    """Whether a template has turned reasoning off, by writing its end into the prompt."""
    close = syntax.reasoning_close
    # A close of several markers, as between channels, may be just what begins every turn.
    if close != first_marker(close):
        close = syntax.reasoning_open + close
    return _ends_with(prompt_end, close)


def _ends_with(text: str, literal: str) -> bool:
    return bool(literal) and without_spaces(text).endswith(without_spaces(literal))
