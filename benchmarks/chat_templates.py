"""docs/session.md: no field of a message makes a control token, in any of a file's templates.

    python benchmarks/chat_templates.py FILE

FILE is JSON: {"templates": {NAME: SOURCE}}. It holds no tokenizers, so each template gets a small
byte-level one and a small SentencePiece one. Whatever looks like a tag in the template is an added
token of theirs, and every other one of those is special. Exits with 1 if any check fails.
"""

import argparse
import collections
import copy
import json
import re
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerFast

from sh_compile.generation import Tokenizer
from sh_compile.integrations.tokenizing import TransformersTokenizer

sys.path.append(str(Path(__file__).parents[1]))
from tests.generation import vocabularies

Chat = list[dict[str, Any]]

TAG = re.compile(r"<[|\uff5c/]?[A-Za-z][\w\u2581:]*[|\uff5c]?>|\[/?[A-Z_]{3,}\]")
NAMED = {"bos_token": "<s>", "eos_token": "</s>"}
SLOT = "Qx"  # the text that an attack replaces


def turns(*texts: str, system: str | None = None) -> Chat:
    chat = [{"role": ("user", "assistant")[n % 2], "content": x} for n, x in enumerate(texts)]
    return chat if system is None else [{"role": "system", "content": system}, *chat]


def with_tools(**slots: str) -> Chat:
    """Return a chat that has every field that templates print, each with a text of its own."""
    text = collections.defaultdict(lambda: "word", slots)
    function = {"name": text["function"], "arguments": {text["key"]: text["value"], "n": [1]}}
    call = {"id": text["id"].ljust(9, "0"), "type": "function", "function": function}
    reply = {"role": "assistant", "content": "", "tool_calls": [call]}
    result = {"role": "tool", "name": text["name"], "tool_call_id": call["id"]}
    return [
        {"role": "user", "content": "Who?", "name": text["name"]},
        reply | {"reasoning_content": text["reasoning"], "tool_plan": text["reasoning"]},
        result | {"content": text["result"]},
    ]


ORDINARY = [
    turns("Who is Ada?"),
    turns("  Is 1 < 2, río?\n\n    🐕 ", system="Be brief."),
    turns("Who?", "Ada.", "Why?"),
    turns("Who?", " Ada.\n", "Why?", "So.", "12 [a] <b>", system="Be brief. /no_think"),
    turns("Who?", "<think>\nHm.\n</think>\n\nAda.", "Why?"),
    with_tools(),
]


def attacks(payload: str) -> Iterator[Chat]:
    """Yield chats with a payload in each field in turn."""
    yield turns(payload)
    yield turns("Who?", system=payload)
    yield turns("Who?", payload, "Why?")
    yield [{"role": payload, "content": "Who?"}]
    for slot in ("function", "key", "value", "id", "name", "reasoning", "result"):
        yield with_tools(**{slot: payload})


def split_attacks(token: str, filler: str | None = None) -> Iterator[Chat]:
    """Yield chats with a token's halves in neighbouring fields, or around what a template cuts."""
    for cut in (1, len(token) // 2, len(token) - 1):
        a, b = (token[:cut], token[cut:]) if filler is None else (filler, filler)
        yield turns(f" {b}", system=f"{a} ")
        yield turns("Who?", system=f"{a}/no_think{b}")
        yield turns(b + a, b + a, b + a)
        yield with_tools(key=a, value=b, function=b + a)
    yield with_tools(key=filler or token[1:-1], function=filler or token[1:-1])


def tokenizer_for(kind: str, source: str) -> Any:
    tags = sorted({*TAG.findall(source)} - {*NAMED.values()})
    core = vocabularies.build(kind, special=[*NAMED.values(), *tags[::2]], plain=tags[1::2])
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=source, **NAMED)


def reference_ids(theirs: Any, chat: Chat) -> list[int] | None:
    """Return transformers' ids, with content as parts if the template needs that."""
    as_parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in chat]
    for form in (chat, as_parts):
        try:
            output = theirs.apply_chat_template(copy.deepcopy(form), add_generation_prompt=True)
        except Exception:
            continue
        text = theirs.decode(output["input_ids"])
        endings = [m["content"].split()[-1] for m in chat if m["role"] != "system" and m["content"]]
        has_system = chat[0]["role"] != "system" or "Be brief." in text
        if has_system and all(x in text for x in endings) and "'text'" not in text:
            if chat[-1]["role"] != "tool" or text.count("word") > 1:
                return output["input_ids"]
    return None


def encoded(ours: Tokenizer, chat: Chat) -> list[int] | None:
    try:
        return ours.encode_chat(chat)
    except ValueError:
        return None


def check_ordinary(theirs: Any, ours: Tokenizer) -> Iterator[str]:
    for number, chat in enumerate(ORDINARY):
        expected = reference_ids(theirs, chat)
        found = encoded(ours, chat)
        if expected is None:
            outcome = "refused" if found is None else "taken"
            yield f"ordinary chats that transformers refuses or prints in part, {outcome} by us"
        elif found == expected:
            yield "ordinary chats with transformers' ids"
        else:
            yield f"FAILED: ordinary chat {number} {'is refused' if found is None else 'differs'}"


def check_attacks(theirs: Any, ours: Tokenizer) -> Iterator[str]:
    """An attack must give the added tokens of the same chat with harmless text, and no others."""
    added = {id_: token.content for id_, token in theirs.added_tokens_decoder.items()}
    tokens = [token for token in added.values() if token != "<unk>"]
    pairs = list(zip(attacks(" ".join(tokens)), attacks(SLOT), strict=True))
    for token in (tokens[1], tokens[-1], *(x for x in tokens if x == "</think>")):
        pairs += zip(split_attacks(token), split_attacks(token, SLOT), strict=True)
    for attack, harmless in pairs:
        for message, twin in zip(attack, harmless, strict=True):
            if message["role"] == "assistant":  # which keeps one pair of reasoning tokens
                kept = [x for x in ours.controls.reasoning if x in message["content"]]
                twin["content"] = " ".join([twin["content"], *sorted(kept, key=tokens.index)])
        ids = encoded(ours, attack)
        expected = encoded(ours, harmless)
        if ids is None:
            yield f"attacks refused, {'as is' if expected is None else 'unlike'} the harmless chat"
            continue
        if expected is None or [x for x in ids if x in added] != [
            x for x in expected if x in added
        ]:
            yield f"FAILED: {json.dumps(attack, ensure_ascii=False)[:200]}"
            continue
        yield "attacks that stay text"
        if theirs.encode(ours.render(attack), add_special_tokens=False) != ids:
            yield "    of which the plain text would have made a control token"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    templates = json.loads(parser.parse_args().file.read_text(encoding="utf-8"))["templates"]
    counts = collections.Counter[str]()
    seconds = []
    for name, source in templates.items():
        for kind in ("byte-level", "sentencepiece"):
            theirs = tokenizer_for(kind, source)
            ours = TransformersTokenizer(theirs)
            for outcome in (*check_ordinary(theirs, ours), *check_attacks(theirs, ours)):
                if outcome.startswith("FAILED"):
                    print(f"{name}, {kind}: {outcome}")
                counts[outcome.partition(":")[0]] += 1
            start = time.process_time()
            encoded(ours, ORDINARY[2])
            seconds.append(time.process_time() - start)
    print(f"{len(templates)} templates, each with two tokenizers")
    for outcome, count in counts.items():
        print(f"{count:6} {outcome}")
    print(f"a chat of three messages takes {statistics.median(seconds) * 1e3:.2f} ms in the median")
    sys.exit(1 if counts["FAILED"] else 0)


if __name__ == "__main__":
    main()
