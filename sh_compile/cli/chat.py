"""``--chat``: each line of input is a user's turn, ``/retry`` or ``/edit TEXT``.

After a reply that calls tools, the next lines are their results, one for each call.
"""

import dataclasses
import sys
from collections.abc import Callable, Iterator

from ..generation import ChatOptions, Message, system_prefix_length
from ..progress import is_speaker, say
from .conversation import Conversation


class Chat:
    """The messages of a conversation, whose last turn can be taken again."""

    def __init__(
        self, conversation: Conversation, system: list[Message], options: ChatOptions
    ) -> None:
        self.conversation = conversation
        self.messages = list(system)
        self._options = options
        self._unanswered_calls: list[str] = []  # their ids
        self._messages_before_last_turn = 0
        self._last_turn: tuple[str, str] | None = None  # the file's text in it, and the user's own
        self._tokens_before_last_turn = 0

    def add_turn(self, text: str, attachment: str = "") -> None:
        """Answer a new turn. ``attachment`` is a file's text, which comes first."""
        self._tokens_before_last_turn = len(self.conversation.ids)
        self._messages_before_last_turn = len(self.messages)
        self._answer(text, attachment)

    def run(self, read_line: Callable[[], str]) -> None:
        """Answer lines of input until there are no more."""
        for line in _lines(read_line):
            command, _, edited = line.partition(" ")
            is_command = line == "/retry" or command == "/edit"
            if not is_command and self._unanswered_calls:
                self._add_result(line)
            elif not is_command:
                self.add_turn(line)
            elif self._last_turn is None or (command == "/edit" and not edited.strip()):
                say("/retry and /edit TEXT take the last turn again, so there must be one")
            else:  # an edit keeps the file's text
                attachment, text = self._last_turn
                del self.messages[self._messages_before_last_turn :]
                self._answer(edited.strip() or text, attachment)

    def _answer(self, text: str, attachment: str) -> None:
        self._last_turn = attachment, text
        self.messages.append({"role": "user", "content": paragraphs(attachment, text)})
        self._reply(self._options, self.conversation.ids[: self._tokens_before_last_turn])

    def _add_result(self, result: str) -> None:
        call_id = self._unanswered_calls.pop(0)
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": result})
        if not self._unanswered_calls:  # a model that had to call again would never answer
            options = dataclasses.replace(self._options, tool_choice="auto", chosen_tool=None)
            self._reply(options, self.conversation.ids)

    def _reply(self, options: ChatOptions, earlier: list[int]) -> None:
        """Answer the messages so far. ``earlier`` has the cached ids that they go on from."""
        conversation = self.conversation
        tokenizer = conversation.tokenizer
        ids = tokenizer.encode_chat(self.messages, conversation.engine.limits.check_length, options)
        reply = conversation.reply(
            tokenizer.retokenize(ids, earlier),
            options,
            system_length=system_prefix_length(self.messages, ids, tokenizer, options),
            is_chat=True,
        )
        self.messages.append(reply.message)
        self._unanswered_calls = [call["id"] for call in reply.tool_calls]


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
