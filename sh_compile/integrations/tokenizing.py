"""Our ``Tokenizer`` over one of transformers, for a model that is opened with torch."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tokenizers import AddedToken

from ..generation import Tokenizer, pieces
from ..generation.tokenizer import named_templates, named_tokens


class TransformersTokenizer(Tokenizer):
    """Encodes and decodes with transformers' tokenizer, which may be written in Python."""

    def __init__(self, wrapped: Any) -> None:
        self.wrapped = wrapped
        wrapped.encode("a")  # which turns off any truncation and padding that its file asks for
        core: Any = wrapped.backend_tokenizer if wrapped.is_fast else None
        templates = named_templates(wrapped.chat_template)
        named = named_tokens(wrapped.special_tokens_map)
        super().__init__(core, templates.get("default"), named, templates.get("tool_use"))

    @property
    def eos_token_id(self) -> int | None:
        return self.wrapped.eos_token_id

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        # Cleaning up would change text that has already been streamed.
        return self.wrapped.decode(
            ids, skip_special_tokens=not special, clean_up_tokenization_spaces=False
        )

    def _added_tokens(self) -> Mapping[int, AddedToken]:
        if self.wrapped.is_fast:
            return super()._added_tokens()
        special = {
            id_: AddedToken(self._token_name(id_), special=True)
            for id_ in self.wrapped.all_special_ids
        }
        added = getattr(self.wrapped, "added_tokens_decoder", None)
        return {**added, **special} if isinstance(added, Mapping) else special

    def _token_name(self, token: int) -> str:
        return str(self.wrapped.convert_ids_to_tokens(token))

    def _encode_raw(self, text: str, special: bool) -> Iterator[list[int]]:
        if len(text) > pieces.PIECE and self.wrapped.is_fast:
            yield from super()._encode_raw(text, special)
        else:
            yield self.wrapped.encode(text, add_special_tokens=special, verbose=False)

    def _encode_apart(self, parts: Sequence[str]) -> Iterator[list[int]]:
        """A Python tokenizer always takes the texts between added tokens one by one."""
        if self.wrapped.is_fast:
            yield from super()._encode_apart(parts)
            return
        for index, part in enumerate(parts):
            if index % 2:  # texts and control tokens alternate
                yield [self.controls.id_of[part]]
                continue
            ids = self.wrapped.encode(
                part, add_special_tokens=False, split_special_tokens=True, verbose=False
            )
            made = set(self._control_ids(ids)) - {self.wrapped.unk_token_id}
            if made:
                token = self._token_name(min(made))
                raise ValueError(
                    f"this tokenizer cannot write {token} as text, but a message has it"
                )
            yield ids
