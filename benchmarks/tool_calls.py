"""docs/tools.md: a call that a chat template renders is parsed back, however its text is cut.

    python benchmarks/tool_calls.py FILE

FILE is JSON: {"templates": {NAME: SOURCE}}. Each template gets the two tokenizers of
chat_templates.py, and a third in which no tag is a token. A template *can render tools* if
transformers prints a tool's definition or a call with it. Exits with 1 if a call is parsed wrongly.
"""

import argparse
import collections
import contextlib
import json
import random
import sys
from pathlib import Path
from typing import Any

import jsonschema
from chat_templates import NAMED, tokenizer_for

from sh_compile.generation import Tokenizer
from sh_compile.integrations.tokenizing import TransformersTokenizer

sys.path.append(str(Path(__file__).parents[1]))
from tests.generation import vocabularies
from tests.generation.parsing import QUESTION, TOOLS, WEATHER, Replies, calling, calls_of

CALLS = [
    [("weather", {"city": "Río de Janeiro", "days": 3})],
    [("weather", {"city": '7 "a" \\ <b>\n  🐕', "hours": [1, 2.5], "unit": "C", "wind": False})],
    [("weather_map", {})],
    [("weather", {"city": "12"}), ("weather_map", {}), ("weather", {"city": "true", "days": 0})],
]
RANDOM_CUTS = 4
FORCED_REPLIES = 2
PASSED = "parsed back"


def can_render_tools(theirs: Any) -> bool:
    tools = [{"type": "function", "function": TOOLS[0]["function"]}]
    chats = [QUESTION]
    for content in ("", None):
        for arguments in ({"city": "Oslo"}, '{"city": "Oslo"}'):
            function = {"name": "weather", "arguments": arguments}
            call = {"id": "abcdefghi", "type": "function", "function": function}
            chats.append(
                [*QUESTION, {"role": "assistant", "content": content, "tool_calls": [call]}]
            )
    for chat in chats:
        with contextlib.suppress(Exception):
            if "weather" in theirs.apply_chat_template(chat, tools=tools, tokenize=False):
                return True
    return False


def ends_early(replies: Replies, calls: list[Any]) -> bool:
    """Whether a template ends the turn after the second call, and then writes further calls.

    A model stops at the end of its turn, so those are in no reply.
    """
    answer = replies.rendered({"role": "assistant", "content": "Yes"}, tools=TOOLS)
    end_of_turn = answer.rpartition("Yes")[2].strip()
    two = replies.rendered(calling(*calls[:2]), tools=TOOLS)
    every = replies.rendered(calling(*calls), tools=TOOLS)
    return bool(end_of_turn) and two.endswith(end_of_turn) and every.startswith(two)


def check(tokenizer: Tokenizer) -> str:
    """Return ``PASSED``, the reason of a refusal, or what has gone wrong."""
    replies = Replies(tokenizer)
    try:
        request = replies.request(tools=TOOLS)
    except ValueError as error:
        return f"refused: {error}"
    chance = random.Random(0)
    for calls in CALLS:
        try:
            text = replies.rendered(calling(*calls), tools=TOOLS)
        except ValueError:
            if len(calls) > 1:  # the template takes one call at a time
                continue
            raise
        if len(calls) > 2 and ends_early(replies, calls):
            calls = calls[:2]
            text = replies.rendered(calling(*calls), tools=TOOLS)
        cuttings = [chance.sample(range(len(text)), len(text) // 3) for _ in range(RANDOM_CUTS)]
        for cuts in ((), range(len(text)), *cuttings):
            reply = replies.parsed(request, replies.ids(text, cuts))
            if calls_of(reply) != calls or reply.strip() or reply.reasoning:
                return f"FAILED: {text!r} gave {reply.message}"
    return PASSED


def check_forced(tokenizer: Tokenizer) -> str | None:
    """Return what is wrong with replies of random tokens that must be calls, if anything."""
    replies = Replies(tokenizer)
    choice = {"type": "function", "function": {"name": "weather"}}
    request = replies.request(600, tools=TOOLS, tool_choice=choice)
    for seed in range(FORCED_REPLIES):
        reply = replies.sampled(request, seed)
        if reply.ended_by == "length":
            continue
        calls = calls_of(reply)
        if len(calls) != 1 or not jsonschema.Draft202012Validator(WEATHER).is_valid(calls[0][1]):
            return f"FAILED: forced, {tokenizer.decode(reply.ids, special=True)!r}: {reply.message}"
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    templates = json.loads(parser.parse_args().file.read_text(encoding="utf-8"))["templates"]
    names_by_outcome = collections.defaultdict(list)
    for name, source in templates.items():
        theirs = [tokenizer_for(kind, source) for kind in ("byte-level", "sentencepiece")]
        ours: list[Tokenizer] = list(map(TransformersTokenizer, theirs))
        ours.append(Tokenizer(vocabularies.build("byte-level", NAMED.values()), source, NAMED))
        outcomes = list(map(check, ours))
        outcome = next((each for each in outcomes if each != PASSED), PASSED)
        if outcome == PASSED:
            outcome = check_forced(ours[0]) or PASSED
        kind = "can render tools" if can_render_tools(theirs[0]) else "cannot render tools"
        names_by_outcome[f"{kind}, {outcome}"].append(name)
    for outcome, names in sorted(names_by_outcome.items()):
        print(f"{len(names):4} {outcome}")
        if outcome.startswith("can ") and PASSED not in outcome:
            print(f"       {', '.join(names)}")
    sys.exit(any("FAILED" in outcome for outcome in names_by_outcome))


if __name__ == "__main__":
    main()
