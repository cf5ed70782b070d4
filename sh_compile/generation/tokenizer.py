"""Turns texts and chats into token ids, and ids back into text.

A *control token*, such as ``<|im_end|>``, gives a chat its structure. Its text becomes that token
in a raw prompt, but never in a chat's message, where that would be prompt injection.
"""

import functools
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import tokenizers

from ..errors import first_line
from ..files import PathLike, parse_json
from . import pieces
from .chat_options import NO_OPTIONS, ChatOptions
from .control_tokens import ControlTokens
from .messages import Message
from .template import ChatTemplate
from .text_encoder import TextEncoder

TOKENIZER = "tokenizer.json"
# The chat templates that we use, by transformers' names for them.
TEMPLATE_FILES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}
REPLACEMENT = "\ufffd"  # what a tokenizer decodes a part of a character to
BYTE_FALLBACK = re.compile(r"<0x([0-9A-F]{2})>")  # SentencePiece's token for a byte: `<0xE2>`

LengthCheck = Callable[[int], object]  # raises if so many tokens are too many


class Tokenizer:
    """A model's tokenizer and chat template, without transformers."""

    def __init__(
        self,
        core: tokenizers.Tokenizer,
        chat_template: str | None = None,
        special_tokens: Mapping[str, str] | None = None,
        tool_template: str | None = None,
    ) -> None:
        """
        Args:
            special_tokens: The tokens that have a name, such as ``eos_token``.
            tool_template: The template for chats with tools, if the model has one for just those.
        """
        self.core = core
        self.special_tokens = dict(special_tokens or {})
        added = self._added_tokens()
        self.special_ids = frozenset(id_ for id_, token in added.items() if token.special)
        sources = [chat_template or "", tool_template or "", *self.special_tokens.values()]
        self.controls = ControlTokens.among(added, " ".join(sources))
        self.template = None
        if chat_template:
            self.template = ChatTemplate(chat_template, self.special_tokens, self.controls)
        self._tool_template = self.template
        if tool_template:
            self._tool_template = ChatTemplate(tool_template, self.special_tokens, self.controls)

    @classmethod
    def read(cls, folder: PathLike) -> Self:
        """Open the tokenizer that transformers has saved in a folder."""
        config = parse_json(Path(folder, "tokenizer_config.json"))
        path = Path(folder, TOKENIZER)
        try:
            core = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:
            raise ValueError(f"{path} is truncated or damaged: {first_line(error)}") from error
        core.no_truncation()
        core.no_padding()
        core.encode_special_tokens = bool(config.get("split_special_tokens"))
        templates = named_templates(config.get("chat_template"))
        for name, file in TEMPLATE_FILES.items():
            if Path(folder, file).exists():
                templates[name] = Path(folder, file).read_text(encoding="utf-8-sig")
        return cls(core, templates.get("default"), named_tokens(config), templates.get("tool_use"))

    @property
    def eos_token_id(self) -> int | None:
        token = self.special_tokens.get("eos_token")
        return None if token is None else self.core.token_to_id(token)

    def encode(
        self, text: str, special: bool = True, check: LengthCheck | None = None
    ) -> list[int]:
        """Tokenize a raw prompt, in which a control token that is spelled out is that token.

        ``special`` adds the tokens that go around any text. ``check`` is called after each piece.
        """
        return _joined(self._encode_raw(text, special), check)

    def encode_chat(
        self,
        messages: Sequence[Message],
        check: LengthCheck | None = None,
        options: ChatOptions = NO_OPTIONS,
    ) -> list[int]:
        """Tokenize a chat up to where the assistant begins. Its messages' text stays text."""
        return self._encode_parts(self.template_for(options).render(messages, options), check)

    def encode_continuation(self, text: str) -> Iterator[list[int]]:
        """Yield ways to tokenize the end of a text. SentencePiece would begin it with a space."""
        yield self._encode_parts([text])
        for before in ("\n", "0"):
            yield self._encode_parts([before + text])[len(self._encode_parts([before])) :]

    def template_for(self, options: ChatOptions) -> ChatTemplate:
        template = self._tool_template if options.tools else self.template
        if template is None:
            raise ValueError("messages need a chat template, and this model's tokenizer has none")
        return template

    def render(self, messages: Sequence[Message], options: ChatOptions = NO_OPTIONS) -> str:
        """Return a chat as one string, only to show. ``encode`` on it would allow injection."""
        return "".join(self.template_for(options).render(messages, options))

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        """Return the text of some ids. Special tokens are left out, unless ``special`` is set."""
        return self.core.decode(ids, skip_special_tokens=not special)

    def token_text(self, token: int) -> str:
        """Return what a token adds to a text. Decoded alone, it might lose its leading space."""
        return self.decode([*self._some_word, token], special=True)[self._length_of_some_word :]

    def token_bytes(self, token: int) -> bytes | None:
        """Return a token's UTF-8, which may be a part of a character, or None if it is unknown."""
        text = self.token_text(token)
        if REPLACEMENT not in text:
            return text.encode()
        name = self._token_name(token)
        fallback = BYTE_FALLBACK.fullmatch(name)
        if fallback:
            return bytes.fromhex(fallback[1])
        alphabet = _byte_level_alphabet()
        return bytes(map(alphabet.__getitem__, name)) if set(name) <= set(alphabet) else None

    def retokenize(self, ids: list[int], history: list[int]) -> list[int]:
        """Return ids for the same text that begin with ``history``, or else ``ids`` themselves.

        A model does not always write a word with the tokens that a tokenizer would give it. Only
        the text between control tokens is cut anew; both lists must have the same control tokens.
        """
        if ids[: len(history)] == history:
            return ids
        runs = self.controls.split_ids(ids)
        *closed, last = self.controls.split_ids(history)
        if len(closed) >= len(runs) or not all(map(self._is_same_run, closed, runs)):
            return ids
        run = runs[len(closed)]
        rest = self.decode(run, special=True)[len(self.decode(last, special=True)) :]
        for ending in self.encode_continuation(rest):
            if self._is_same_run(last + ending, run):
                return [*history, *ending, *itertools.chain(*runs[len(closed) + 1 :])]
        return ids

    def _is_same_run(self, a: list[int], b: list[int]) -> bool:
        if a == b:
            return True
        if self._control_ids(a) != self._control_ids(b):
            return False
        return self.decode(a, special=True) == self.decode(b, special=True)

    def _encode_parts(self, parts: Sequence[str], check: LengthCheck | None = None) -> list[int]:
        """Tokenize a text, a control token, a text, and so on."""
        text = "".join(parts)
        borders = list(itertools.accumulate(map(len, parts)))
        intended = zip(borders[:-1:2], borders[1::2], strict=True)
        spelled = (found.span() for found in self.controls.pattern.finditer(text))
        # The plain tokenizer will do if the text holds control tokens only where they are meant.
        if all(a == b for a, b in itertools.zip_longest(intended, spelled)):
            ids = self.encode(text, special=False, check=check)
            # A normalizer may still have made a control token, as from full-width brackets.
            allowed = Counter(self.controls.id_of[token] for token in parts[1::2])
            if Counter(self._control_ids(ids)) <= allowed:
                return ids
        return _joined(self._encode_apart(parts), check)

    def _control_ids(self, ids: Iterable[int]) -> list[int]:
        return [token for token in ids if token in self.controls.ids]

    @functools.cached_property
    def _some_word(self) -> list[int]:
        return self.encode("a", special=False)

    @functools.cached_property
    def _length_of_some_word(self) -> int:
        return len(self.decode(self._some_word))

    # `TransformersTokenizer` overrides these for a Python tokenizer, which has no `core`.

    def _added_tokens(self) -> Mapping[int, tokenizers.AddedToken]:
        return self.core.get_added_tokens_decoder()

    def _token_name(self, token: int) -> str:
        return self.core.id_to_token(token) or ""

    def _encode_raw(self, text: str, special: bool) -> Iterator[list[int]]:
        if len(text) <= pieces.PIECE:
            yield self.core.encode(text, add_special_tokens=special).ids
            return
        # A text of one letter shows which tokens, such as BOS, are added before and after any text.
        around = self.core.encode("a", add_special_tokens=special)
        is_added = around.special_tokens_mask
        yield around.ids[: is_added.index(0)]
        yield from pieces.encode_in_pieces(text, self._tokenize_window)
        yield around.ids[len(is_added) - is_added[::-1].index(0) :]

    def _tokenize_window(self, text: str) -> pieces.Window:
        encoding = self.core.encode(text, add_special_tokens=False)
        return pieces.Window(encoding.ids, [end for _, end in encoding.offsets])

    def _encode_apart(self, parts: Sequence[str]) -> Iterator[list[int]]:
        return self._text_encoder.encode(parts)

    @functools.cached_property
    def _text_encoder(self) -> TextEncoder:
        return TextEncoder(self.core, self.controls)


def named_templates(given: Any) -> dict[str, str]:
    """Return a tokenizer's chat templates by name. It has one, or a dictionary or list of some."""
    if isinstance(given, list):
        return {entry["name"]: entry["template"] for entry in given}
    if isinstance(given, dict):
        return dict(given)
    return {"default": given} if given else {}


def named_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    """Pick ``bos_token`` and the like from a tokenizer's settings."""
    named = {name: value for name, value in config.items() if name.endswith("_token")}
    texts = {name: x.get("content") if isinstance(x, dict) else x for name, x in named.items()}
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def _joined(encoded: Iterable[list[int]], check: LengthCheck | None) -> list[int]:
    ids: list[int] = []
    for piece in encoded:
        ids += piece
        if check is not None:
            check(len(ids))
    return ids


@functools.cache
def _byte_level_alphabet() -> dict[str, int]:
    """Map byte-level BPE's characters to bytes. Those of Latin-1 stand for themselves."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    unprintable = (byte for byte in range(256) if chr(byte) not in alphabet)
    return {char: ord(char) if ord(char) < 256 else next(unprintable) for char in alphabet}
