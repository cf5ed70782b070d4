"""Finds a tokenizer's control tokens, to guard against prompt injection.

*Control tokens* are the added tokens that give a chat its structure. If the text ``<|im_end|>`` in
a user's message became that token, the user could end the turn and forge a system message. So in a
message such text must stay text. ``marking.py`` and ``text_encoder.py`` see to that.

Many control tokens are not marked special, as DeepSeek's role tokens and Qwen's
``<tool_response>``. Other added tokens are only vocabulary, as Pythia's runs of spaces and Gemma's
``<table>``.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Self

from tokenizers import AddedToken

# The roles that a template may build a control token from, as in `'<|' + role + '|>'`.
ROLES = "system", "developer", "user", "assistant", "tool", "ipython", "function", "observation"

# Markup has both a letter, of any script, and punctuation: `[INST]` does, but `---` does not.
LETTER = re.compile(r"[^\W\d_]")
PUNCTUATION = re.compile(r"[^\w\s\u2581]")  # U+2581 is SentencePiece's space
# Markup that a template may put together: `<|end|>` or `<user>`. U+FF5C is DeepSeek's wide bar.
BAR_OR_ROLE = re.compile("|".join([r"[|\uff5c]", *ROLES]), re.IGNORECASE)
# A character that a template's string literal writes by its number, as `\uff5c`.
UNICODE_ESCAPE = re.compile(r"\\u([0-9a-fA-F]{4})")
# A token that opens or closes a reply's reasoning: `<think>`, `[/THINK]` or `<seed:think>`.
REASONING = re.compile(r"\W+(\w+:)?(think|thinking|thought|reasoning)\W+", re.IGNORECASE)
NEVER_MATCHES = "((?!))"  # the pattern for no tokens; it has one group, like that for some


class ControlTokens:
    """A tokenizer's control tokens. ``pattern`` finds their text in a string."""

    def __init__(self, ids: Mapping[str, int]) -> None:
        self.id_of = dict(ids)
        self.ids = frozenset(ids.values())
        self.pattern = re.compile(f"({_any_of(ids)})" if ids else NEVER_MATCHES)
        # A model writes these tokens and its client sends them back, so a reply may hold them.
        self.reasoning = [token for token in ids if REASONING.fullmatch(token)]

    @classmethod
    def among(cls, added: Mapping[int, AddedToken], template: str) -> Self:
        """Choose the control tokens among a tokenizer's ``added`` tokens, which are given by id.

        They are the special tokens, and the markup that the chat template holds or may build.
        """
        template = UNICODE_ESCAPE.sub(lambda found: chr(int(found[1], 16)), template)

        def is_control(token: AddedToken) -> bool:
            text = token.content
            if token.special:
                return bool(text.strip())  # whitespace is text, even if it is marked special
            is_markup = LETTER.search(text) and PUNCTUATION.search(text)
            return bool(is_markup and (text in template or BAR_OR_ROLE.search(text)))

        return cls({token.content: id_ for id_, token in added.items() if is_control(token)})

    def split_ids(self, ids: list[int]) -> list[list[int]]:
        """Cut a list of ids before each control token. The first run has none, and may be empty."""
        starts = [index for index, token in enumerate(ids) if token in self.ids]
        return [ids[a:b] for a, b in zip([0, *starts], [*starts, len(ids)], strict=True)]


def _any_of(words: Iterable[str]) -> str:
    """Return a pattern that matches the longest of some words: ``a(?:b|c|)`` for a, ab and ac.

    It has the form of a trie, so it is fast for thousands of words.
    """
    endings = defaultdict[str, list[str]](list)
    for word in words:
        endings[word[:1]].append(word[1:])
    choices = [re.escape(first) + _any_of(rest) for first, rest in endings.items() if first]
    if "" in endings:  # a word ends here; this choice comes last, so that a longer word wins
        choices.append("")
    return choices[0] if len(choices) == 1 else f"(?:{'|'.join(choices)})"
