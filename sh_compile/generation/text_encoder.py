"""Tokenizes a chat whose messages hold the text of control tokens, such as ``<|im_end|>``.

That text gets ordinary tokens, so that a message cannot end its turn or forge another.
"""

import secrets
from collections.abc import Iterator, Sequence

import tokenizers

from .control_tokens import ControlTokens
from .pieces import Window, encode_in_pieces

EDGE = "\U000f0000"  # a private character, so that no other added token overlaps a secret name


class TextEncoder:
    """A tokenizer that shares another's vocabulary, but knows its control tokens by secret names.

    A chat still goes through it as one text. So SentencePiece's leading space, and tokens that
    swallow the spaces beside them, behave as they do in the original.
    """

    def __init__(self, core: tokenizers.Tokenizer, controls: ControlTokens) -> None:
        self._controls = controls
        self._model = core.model
        self._renamed = tokenizers.Tokenizer(core.model)
        if core.normalizer is not None:
            self._renamed.normalizer = core.normalizer
        if core.pre_tokenizer is not None:
            self._renamed.pre_tokenizer = core.pre_tokenizer

        secret = secrets.token_hex(16)
        self._names = {token: f"{EDGE}{secret}{id_}{EDGE}" for token, id_ in controls.id_of.items()}
        added = {
            id_: self._with_secret_name(token) if id_ in controls.ids else token
            for id_, token in core.get_added_tokens_decoder().items()
        }
        self._renamed.add_tokens(list(added.values()))
        self._original_ids = {
            self._renamed.token_to_id(token.content): id_ for id_, token in added.items()
        }

    def encode(self, parts: Sequence[str]) -> Iterator[list[int]]:
        """Yield, in pieces, the ids of a text, a control token, a text, and so on."""
        named = list(parts)
        named[1::2] = [self._names[token] for token in parts[1::2]]
        return encode_in_pieces("".join(named), self._tokenize)

    def _with_secret_name(self, token: tokenizers.AddedToken) -> tokenizers.AddedToken:
        name = self._names[token.content]
        normalizer = self._renamed.normalizer
        survives = normalizer is None or normalizer.normalize_str(name) == name
        return tokenizers.AddedToken(
            name, lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized and survives
        )

    def _tokenize(self, text: str) -> Window:
        encoding = self._renamed.encode(text, add_special_tokens=False)
        window = Window([], [])
        for id_, token, (_, end) in zip(
            encoding.ids, encoding.tokens, encoding.offsets, strict=True
        ):
            ids = [id_]
            if id_ in self._original_ids and token != self._model.id_to_token(id_):
                ids = [self._original_ids[id_]]
            elif self._is_control(id_, token):
                ids = self._spell(token)
            window.ids.extend(ids)
            window.ends.extend(end for _ in ids)
        return window

    def _is_control(self, id_: int, token: str) -> bool:
        """Whether the vocabulary itself has made a control token of text, as Unigram's can."""
        if id_ not in self._controls.ids or token != self._model.id_to_token(id_):
            return False
        return token != getattr(self._model, "unk_token", None)

    def _spell(self, token: str) -> list[int]:
        """Tokenize a control token's text one character at a time, so that it stays text."""
        pieces = [piece for character in token for piece in self._model.tokenize(character)]
        if any(self._is_control(piece.id, piece.value) for piece in pieces):
            raise ValueError(f"this tokenizer cannot write {token} as text, but a message has it")
        return [piece.id for piece in pieces]
