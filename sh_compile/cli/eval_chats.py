"""``sh-compile eval --chats``: run the user's chats, and show the replies that differ.

The *full cache* is the original model. A *setting* is one transformed model that is compared with
it, and a *span* is evicted text that recall has brought back for a reply.
"""

import re
import textwrap
from collections.abc import Iterator, Sequence

from ..evaluation.chat_file import Chat, parse_chats
from ..evaluation.chats import BudgetedReply, ChatComparison, ChatResult, EncodedChat
from ..progress import stage
from ..report import format_table
from .text import read_text

SHOWN_OF_MESSAGE = 200  # the last characters of a chat's last message, which say which chat it is
# What a terminal would obey: control characters but tab and line feed, and the characters that
# break a line or turn the direction of the text.
UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")
INDENT = "  "


def read_chats(path: str) -> list[Chat]:
    """Read the chats in a file, or in standard input for ``-``."""
    try:
        return parse_chats(read_text(path), _name(path))
    except ValueError as error:  # whose message may quote the file
        raise ValueError(as_plain_text(str(error))) from None


def encode_chats(comparison: ChatComparison, chats: Sequence[Chat], path: str) -> list[EncodedChat]:
    """Tokenize all chats, so that one that the template refuses is found before any model runs."""
    encoded = []
    for chat in chats:
        try:
            encoded.append(comparison.encode(chat))
        except ValueError as error:
            place = f"{_name(path)}, line {chat.line}, chat {chat.number}"
            raise ValueError(as_plain_text(f"{place}: {error}")) from error
    return encoded


def run_chats(comparison: ChatComparison, chats: Sequence[EncodedChat]) -> list[ChatResult]:
    """Get every model's reply to every chat, under a progress bar."""
    results = []
    with stage(f"Replying to {_count(len(chats), 'chat')}") as advance:
        for chat in chats:
            results.append(comparison.compare(chat))
            advance(len(results), len(chats))
    return results


def format_chats(results: Sequence[ChatResult], model: str, positions: int | None) -> str:
    """Show each chat with a reply that is not the full cache's, and then a table of counts.

    ``positions`` is the most tokens that the full cache can take.
    """
    shown = [result for result in results if not all(reply.same for reply in result.replies)]
    sections = ["\n".join(_chat_lines(result, positions)) for result in shown]
    title = f"{model}: greedy replies to {_count(len(results), 'chat')}, beside the full cache's"
    return as_plain_text("\n\n".join([*sections, f"{title}\n{_counts(results)}"]))


def as_plain_text(text: str) -> str:
    """Spell out each character that a terminal would obey, as ``\\x1b`` for escape."""
    return UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def _counts(results: Sequence[ChatResult]) -> str:
    rows = [["setting", "same", "different", "too long to compare", "with evictions"]]
    for replies in zip(*(result.replies for result in results), strict=True):
        verdicts = [reply.same for reply in replies]
        counts = [verdicts.count(verdict) for verdict in (True, False, None)]
        counts.append(sum(reply.evicted > 0 for reply in replies))
        rows.append([replies[0].system, *map(str, counts)])
    return format_table(rows)


def _chat_lines(result: ChatResult, positions: int | None) -> Iterator[str]:
    yield f"Chat {result.chat} (line {result.line}), {_count(result.prompt_tokens, 'token')}"
    message = result.last_message
    if len(message) > SHOWN_OF_MESSAGE:
        message = f"...{message[-SHOWN_OF_MESSAGE:]}"
    yield from _quoted("last message:", message, depth=1)
    if result.full_reply is None:
        yield f"{INDENT}full cache: the chat is too long for the model's {positions} positions"
    else:
        yield from _quoted("full cache:", result.full_reply, depth=1)
    for reply in result.replies:
        yield from _reply_lines(reply)


def _reply_lines(reply: BudgetedReply) -> Iterator[str]:
    if reply.reply is None:
        yield f"{INDENT}{reply.system}: the chat is too long without recall"
        return
    evicted = f"{_count(reply.evicted, 'token')} evicted"
    if reply.same:
        yield f"{INDENT}{reply.system}: the same, with {evicted}"
        return
    facts = [evicted, f"{_count(len(reply.recalled), 'span')} came back"]
    if reply.shared_tokens is not None:
        facts.insert(0, f"differs from token {reply.shared_tokens + 1} on")
    yield from _quoted(f"{reply.system}: {'; '.join(facts)}", reply.reply, depth=1)
    for span in reply.recalled:
        yield from _quoted(f"span of tokens {span.start} to {span.stop}:", span.text, depth=2)


def _quoted(heading: str, text: str, *, depth: int) -> Iterator[str]:
    """Yield a heading, and a text with a bar before each line, so that none looks like ours."""
    yield f"{INDENT * depth}{heading}"
    bar = f"{INDENT * (depth + 1)}| "
    yield textwrap.indent(as_plain_text(text), bar, lambda line: True) or bar


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def _name(path: str) -> str:
    return "standard input" if path == "-" else path
