"""Tells the control tokens that a chat template writes from the same text in a message.

A control token, such as ``<|im_end|>``, gives a chat its structure. No message may inject one.

While a template runs, each control token in its *own* text is a placeholder: a random number, drawn
anew for each rendering. The messages are left as they are. However the template cuts, joins and
filters them, they cannot make a placeholder, so all else in its output is text.

A template may also put a token together, so every concatenation goes through this file:

    {{ '<|' + message.role + '|>' }}    ->    {{ ['<|' | own, message.role, '|>' | own] | add }}
"""

import functools
import itertools
import operator
import re
import secrets
from collections.abc import Iterable, Iterator
from typing import Any, Self

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context
from jinja2.visitor import NodeTransformer

from .control_tokens import ControlTokens

MARKER = "sh_compile marker"  # its name among a template's variables, which no template can write
SECRET_DIGITS = 32
ID_DIGITS = 8


class OwnText(str):
    """A string that no message has had a say in: a template's literal, or a standard role."""

    def __new__(cls, text: str) -> Any:
        """Return a plain string. Jinja gives the result of ``format`` the type of the pattern."""
        return text

    @classmethod
    def of(cls, text: str) -> Self:
        return str.__new__(cls, text)

    def upper(self) -> str:
        return OwnText.of(super().upper())

    def lower(self) -> str:
        return OwnText.of(super().lower())

    def capitalize(self) -> str:
        return OwnText.of(super().capitalize())

    def strip(self, characters: str | None = None, /) -> str:
        stripped = super().strip(characters)
        return OwnText.of(stripped) if characters is None else stripped


class Marker:
    """The placeholders of one rendering. They are digits, which JSON and case filters keep."""

    def __init__(self, controls: ControlTokens) -> None:
        self._controls = controls
        self._secret = f"{secrets.randbelow(10**SECRET_DIGITS):0{SECRET_DIGITS}}"
        self._tokens: dict[str, str] = {}  # by the digits that follow the secret

    def placeholder(self, token: str) -> str:
        digits = f"{self._controls.id_of[token]:0{ID_DIGITS}}"
        self._tokens[digits] = token
        return self._secret + digits

    def mark(self, text: str) -> OwnText:
        """Replace the control tokens in a template's own text."""
        return OwnText.of(
            self._controls.pattern.sub(lambda found: self.placeholder(found[0]), text)
        )

    def split(self, output: str) -> list[str]:
        """Cut a template's output into text, a control token, text, and so on."""
        first, *others = output.split(self._secret)
        parts = [first]
        for other in others:
            token = self._tokens.get(other[:ID_DIGITS])
            if token is None:
                raise ValueError("this model's chat template cuts a control token in two")
            parts += [token, other[ID_DIGITS:]]
        return parts

    def unmark(self, text: str) -> str:
        """Put the control tokens back into an error's message."""
        pattern = rf"{self._secret}(\d{{0,{ID_DIGITS}}})"
        return re.sub(pattern, lambda found: self._tokens.get(found[1], ""), text)


def compile_marked(environment: jinja2.Environment, source: str) -> jinja2.Template:
    """Compile a template that marks its control tokens with the ``Marker`` in its variables."""
    environment.filters |= {"_own": _own, "_add": _add, "_concat": _concat}
    tree = _MarkOwnText().visit(environment.parse(source))
    return environment.from_string(tree.set_environment(environment))


class _MarkOwnText(NodeTransformer):
    """Sends a template's literals and concatenations through the filters below.

    Jinja calls each ``visit_`` method for the nodes of the class that it names.
    """

    def visit_Const(self, node: nodes.Const) -> nodes.Expr:
        return _filtered(node, "_own") if isinstance(node.value, str) else node

    def visit_TemplateData(self, node: nodes.TemplateData) -> nodes.Expr:
        return _filtered(nodes.Const(node.data, lineno=node.lineno), "_own")

    def visit_Add(self, node: nodes.Add) -> nodes.Expr:
        return self._combined(_summands(node), "_add")

    def visit_Concat(self, node: nodes.Concat) -> nodes.Expr:
        return self._combined(node.nodes, "_concat")

    def visit_Output(self, node: nodes.Output) -> nodes.Output:
        if len(node.nodes) > 1:
            return nodes.Output([self._combined(node.nodes, "_concat")], lineno=node.lineno)
        return nodes.Output([self.visit(child) for child in node.nodes], lineno=node.lineno)

    def _combined(self, operands: list[nodes.Expr], name: str) -> nodes.Expr:
        items = [self.visit(operand) for operand in operands]
        return _filtered(nodes.List(items, lineno=operands[0].lineno), name)


def _summands(node: nodes.Expr) -> list[nodes.Expr]:
    """Flatten ``a + b + c``, and also ``a + b ~ c``, in which ``~`` binds more tightly."""
    if not isinstance(node, nodes.Add):
        return [node]
    if isinstance(node.right, nodes.Concat):
        strings = [nodes.Concat([item], lineno=item.lineno) for item in node.right.nodes]
        return [*_summands(node.left), *strings]
    return [*_summands(node.left), node.right]


def _filtered(node: nodes.Expr, name: str) -> nodes.Filter:
    """Return the expression ``node | name``."""
    # The empty fields are the filter's args, kwargs, *args and **kwargs. Jinja takes no keywords.
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


@jinja2.pass_context
def _own(context: Context, text: str) -> OwnText:
    return context[MARKER].mark(text)


@jinja2.pass_context
def _add(context: Context, operands: list[Any]) -> Any:
    return functools.reduce(operator.add, _with_own_text_joined(context[MARKER], operands))


@jinja2.pass_context
def _concat(context: Context, operands: list[Any]) -> str:
    joined = list(_with_own_text_joined(context[MARKER], operands))
    if len(joined) == 1 and isinstance(joined[0], OwnText):
        return joined[0]
    return "".join(map(str, joined))


def _with_own_text_joined(marker: Marker, operands: Iterable[Any]) -> Iterator[Any]:
    """Join neighbours that are both the template's own, and mark the tokens that they form."""
    for is_own, group in itertools.groupby(operands, lambda x: isinstance(x, OwnText)):
        if is_own:
            yield marker.mark("".join(group))
        else:
            yield from group
