"""``--chat``: each line of input is a user's turn, ``/retry`` or ``/edit TEXT``."""

import sys
from collections.abc import Callable, Iterator

from ..generation import Message
from ..progress import is_speaker, say
from .conversation import Conversation


class Chat:
    """The messages of a conversation, whose last turn can be taken again."""

    def __init__(self, conversation: Conversation, system: list[Message]) -> None:
        self.conversation = conversation
        self.messages = list(system)
        self._last_turn: tuple[str, str] | None = None  # the file's text in it, and the user's own
        self._tokens_before_last_turn = 0

    def add_turn(self, text: str, attachment: str = "") -> None:
        """Answer a new turn. ``attachment`` is a file's text, which comes first."""
        self._tokens_before_last_turn = len(self.conversation.ids)
        self._answer(text, attachment)

    def run(self, read_line: Callable[[], str]) -> None:
        """Answer lines of input until there are no more."""
        for line in _lines(read_line):
            command, _, edited = line.partition(" ")
            if line != "/retry" and command != "/edit":
                self.add_turn(line)
            elif self._last_turn is None or (command == "/edit" and not edited.strip()):
                say("/retry and /edit TEXT take the last turn again, so there must be one")
            else:  # an edit keeps the file's text
                attachment, text = self._last_turn
                del self.messages[-2:]  # the last turn and its reply
                self._answer(edited.strip() or text, attachment)

    def _answer(self, text: str, attachment: str) -> None:
        conversation = self.conversation
        tokenizer = conversation.tokenizer
        self._last_turn = attachment, text
        self.messages.append({"role": "user", "content": paragraphs(attachment, text)})
        ids = tokenizer.encode_chat(self.messages, check=conversation.engine.check_length)
        earlier = conversation.ids[: self._tokens_before_last_turn]
        reply = conversation.reply(tokenizer.retokenize(ids, earlier), is_chat=True)
        self.messages.append({"role": "assistant", "content": reply})


def paragraphs(*texts: str) -> str:
    """Join the texts that are not empty, with a blank line between them."""
    return "\n\n".join(text for text in texts if text)


def _lines(read_line: Callable[[], str]) -> Iterator[str]:
    while True:
        if sys.stdin.isatty() and is_speaker():
            print("> ", end="", file=sys.stderr, flush=True)
        line = read_line()
        if not line:
            return
        if line.strip():
            yield line.strip()
