"""Control tokens: the added tokens that give a chat its structure, which no message may spell.

Many are not marked special, as DeepSeek's role tokens and Qwen's ``<tool_response>``. Other added
tokens are only vocabulary, as Pythia's runs of spaces and Gemma's ``<table>``.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Self

from tokenizers import AddedToken

# The roles that a template may build a control token from, as in `'<|' + role + '|>'`.
ROLES = "system", "developer", "user", "assistant", "tool", "ipython", "function", "observation"

LETTER = re.compile(r"[^\W\d_]")
PUNCTUATION = re.compile(r"[^\w\s\u2581]")  # U+2581 is SentencePiece's space
BAR_OR_ROLE = re.compile("|".join([r"[|\uff5c]", *ROLES]), re.IGNORECASE)
UNICODE_ESCAPE = re.compile(r"\\u([0-9a-fA-F]{4})")
REASONING = re.compile(r"\W+(\w+:)?(think|thinking|thought|reasoning)\W+", re.IGNORECASE)


class ControlTokens:
    """A tokenizer's control tokens, and where a text spells them."""

    def __init__(self, ids: Mapping[str, int]) -> None:
        self.id_of = dict(ids)
        self.ids = frozenset(ids.values())
        self.pattern = re.compile(f"({_any_of(ids)})" if ids else "((?!))")
        # Those around a reply's reasoning, which a model writes and its client sends back.
        self.reasoning = [token for token in ids if REASONING.fullmatch(token)]

    @classmethod
    def among(cls, added: Mapping[int, AddedToken], template: str) -> Self:
        """Choose the special tokens, and the markup that the template has or may build."""
        template = UNICODE_ESCAPE.sub(lambda found: chr(int(found[1], 16)), template)

        def is_control(token: AddedToken) -> bool:
            text = token.content
            if token.special:
                return bool(text.strip())
            is_markup = LETTER.search(text) and PUNCTUATION.search(text)
            return bool(is_markup and (text in template or BAR_OR_ROLE.search(text)))

        return cls({token.content: id_ for id_, token in added.items() if is_control(token)})

    def split_ids(self, ids: list[int]) -> list[list[int]]:
        """Cut a list of ids before each control token. The first run has none, and may be empty."""
        starts = [index for index, token in enumerate(ids) if token in self.ids]
        return [ids[a:b] for a, b in zip([0, *starts], [*starts, len(ids)], strict=True)]


def _any_of(words: Iterable[str]) -> str:
    """Return a pattern for the longest of some words. As a trie, it is fast for thousands."""
    endings = defaultdict[str, list[str]](list)
    for word in words:
        endings[word[:1]].append(word[1:])
    choices = [re.escape(first) + _any_of(rest) for first, rest in endings.items() if first]
    if "" in endings:
        choices.append("")
    return choices[0] if len(choices) == 1 else f"(?:{'|'.join(choices)})"
