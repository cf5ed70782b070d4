"""Chat templates, with the names and tags that transformers offers them."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.sandbox import ImmutableSandboxedEnvironment

Message = Mapping[str, Any]
Template = Callable[[Sequence[Message]], str]  # the text up to where the assistant begins


def compile_template(source: str, special_tokens: Mapping[str, str]) -> Template:
    """It comes with a model, and so runs in a sandbox."""
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _Generation]
    )
    sandbox.filters["tojson"] = lambda x, **how: json.dumps(x, **{"ensure_ascii": False} | how)
    offered: dict[str, Any] = {"raise_exception": _refuse}
    offered["strftime_now"] = lambda form: datetime.now().strftime(form)
    offered |= {"add_generation_prompt": True, "tools": None, "documents": None, **special_tokens}

    def render(messages: Sequence[Message]) -> str:
        try:
            return sandbox.from_string(source).render(offered, messages=messages)
        except (jinja2.TemplateError, TypeError) as error:
            raise ValueError(f"the chat template cannot take these messages: {error}") from error

    return render


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


class _Generation(Extension):
    """``{% generation %}`` marks the assistant's words for training, and writes nothing itself."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)
