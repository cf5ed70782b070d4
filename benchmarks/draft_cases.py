"""The prompts on which drafts are timed: Spec-Bench's tasks, and texts and code to copy or edit.

The first half of each task is for tuning, and the second half for reporting.
"""

import calendar
import colorsys
import fnmatch
import inspect
import json
import random
import shlex
import statistics
import string
from pathlib import Path

PASSAGE_WORDS = 110
TYPO_EVERY = 20  # words
TEXT_EDITS = (
    "Repeat the following text exactly.",
    "Correct the spelling mistakes in the following text. Reply with the whole corrected text.",
)
# Functions of the standard library, and an edit of each.
CODE_EDITS = (
    (colorsys.rgb_to_hsv, "Rename the variable maxc to largest"),
    (string.capwords, "Add type annotations"),
    (statistics.median_high, "Rename the argument data to values"),
    (calendar.timegm, "Add a comment above the return statement"),
    (colorsys.hsv_to_rgb, "Add a docstring"),
    (fnmatch.filter, "Rename the variable result to matches"),
    (statistics.median_low, "Add type annotations"),
    (shlex.quote, "Rename the argument s to word"),
    (colorsys.rgb_to_hls, "Add a docstring"),
    (calendar.monthrange, "Rename the variable ndays to length"),
)
LOOP = 32  # a reply loops once so many tokens, or one period, repeat those just before them


def tasks(spec_bench: Path) -> dict[str, list[str]]:
    """Return each task's prompts. Of a chat, only the first turn is taken."""
    listed = json.loads(spec_bench.read_text())["tasks"]
    prompts = {name: [turns[0] for turns in cases] for name, cases in listed.items()}
    articles = [prompt.removeprefix("Summarize: ") for prompt in prompts["summarization"]]
    edits = {
        "edit_text": [_text_edit(number, article) for number, article in enumerate(articles)],
        "edit_code": [
            f"{edit} in this function. Reply with the whole function.\n\n"
            f"```python\n{inspect.getsource(function)}```"
            for function, edit in CODE_EDITS
        ],
    }
    return edits | prompts


def _text_edit(number: int, article: str) -> str:
    """Ask in turn for a copy of an article's beginning, and for a copy without its typos."""
    words = article.split()[:PASSAGE_WORDS]
    if number % 2:
        long_words = [index for index, word in enumerate(words) if len(word) > 4 and word.isalpha()]
        for index in random.Random(number).sample(long_words, len(words) // TYPO_EVERY):
            word = words[index]
            words[index] = word[0] + word[2] + word[1] + word[3:]
    return f"{TEXT_EDITS[number % 2]}\n\n{' '.join(words)}"


def loop_start(reply: list[int]) -> int | None:
    """Return the index at which a reply begins to repeat itself in a loop, or None."""
    for start in range(1, len(reply)):
        for period in range(1, start + 1):
            again = reply[start : start + max(period, LOOP)]
            if len(again) >= LOOP and again == reply[start - period :][: len(again)]:
                return start
    return None
