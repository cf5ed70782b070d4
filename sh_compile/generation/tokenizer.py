"""Between text or messages and token ids."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Self

import tokenizers

from ..errors import first_line
from ..files import PathLike, parse_json
from .template import Message, Template, compile_template

TOKENIZER = "tokenizer.json"
PIECE, OVERLAP = 2**17, 2**10  # characters

Check = Callable[[int], object]  # raises if so many tokens are too many


class Tokenizer:
    def __init__(self, core: tokenizers.Tokenizer, template: Template | None) -> None:
        self.core = core
        self.template = template

    @classmethod
    def read(cls, folder: PathLike) -> Self:
        """As transformers saves one."""
        config = parse_json(Path(folder, "tokenizer_config.json"))
        try:
            core = tokenizers.Tokenizer.from_file(str(path := Path(folder, TOKENIZER)))
        except Exception as error:
            raise ValueError(f"{path} is truncated or damaged: {first_line(error)}") from error
        core.no_truncation()
        core.no_padding()
        core.encode_special_tokens = bool(config.get("split_special_tokens"))
        special = {k: v for k, v in config.items() if k.endswith("_token") and isinstance(v, str)}
        own_file = Path(folder, "chat_template.jinja")
        source = config.get("chat_template")
        source = own_file.read_text(encoding="utf-8-sig") if own_file.exists() else source
        return cls(core, compile_template(source, special) if source else None)

    def render(self, messages: Sequence[Message]) -> str:
        if self.template is None:
            raise ValueError("messages need a chat template, and this model's tokenizer has none")
        return self.template(messages)

    def encode(self, text: str, special: bool = True, check: Check | None = None) -> list[int]:
        """``special`` adds the tokens that go around any text, as a chat template does itself."""
        ids: list[int] = []
        for piece in self._pieces(text, special):
            ids += piece
            if check is not None:
                check(len(ids))
        return ids

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        return self.core.decode(ids, skip_special_tokens=not special)

    def retokenize(self, ids: list[int], history: list[int]) -> list[int]:
        """The same text, with the ids of ``history`` if it begins with what those spell.

        A model does not always write a word with the tokens that a tokenizer would give it.
        """
        if ids[: len(history)] == history:
            return ids
        whole = self.decode(ids, special=True)
        past = self.decode(history, special=True)
        kept = history + self.encode(whole[len(past) :], special=False)
        return kept if self.decode(kept, special=True) == whole else ids

    def _pieces(self, text: str, special: bool) -> Iterator[list[int]]:
        """To encode a text at once takes a hundred bytes for each character.

        Windows overlap, and each takes over at a token far from its own ends and from the other's.
        """
        if len(text) <= PIECE:
            yield self.core.encode(text, add_special_tokens=special).ids
            return
        around = self.core.encode("a", add_special_tokens=special)
        is_added = around.special_tokens_mask
        yield around.ids[: is_added.index(0)]
        for done in range(0, len(text), PIECE):
            start = max(done - OVERLAP, 0)
            end = done + PIECE
            window = self.core.encode(text[start : end + OVERLAP], add_special_tokens=False)
            ends = (start + stop for _, stop in window.offsets)
            yield [t for t, stop in zip(window.ids, ends, strict=True) if done < stop <= end]
        yield around.ids[len(is_added) - is_added[::-1].index(0) :]
