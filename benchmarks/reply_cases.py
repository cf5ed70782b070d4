"""Made-up chats whose replies can be checked: each asks for something that stands far back.

A task is a function from a random generator and some paragraphs of prose to one case. The three
needle tasks have the form of RULER's (Hsieh et al., 2024), with words of our own.
"""

import json
import uuid
from collections.abc import Callable
from random import Random
from typing import NamedTuple

from questions import Messages

FIRST_NAMES = [
    "Anna",
    "Boris",
    "Clara",
    "David",
    "Elena",
    "Felix",
    "Greta",
    "Hugo",
    "Irene",
    "Jonas",
    "Karen",
    "Lucas",
    "Marta",
    "Nora",
    "Oscar",
    "Paula",
    "Rosa",
    "Simon",
    "Tessa",
    "Victor",
]
LAST_NAMES = [
    "Alder",
    "Birch",
    "Cedar",
    "Dale",
    "Ember",
    "Field",
    "Grove",
    "Heath",
    "Ivory",
    "Jasper",
    "Knoll",
    "Larch",
    "Marsh",
    "North",
    "Olive",
    "Pine",
    "Quill",
    "Reed",
    "Stone",
    "Thorn",
]
CITIES = [
    "Lisbon",
    "Oslo",
    "Vienna",
    "Dublin",
    "Prague",
    "Madrid",
    "Athens",
    "Warsaw",
    "Geneva",
    "Naples",
    "Bergen",
    "Porto",
]
THINGS = [
    "lantern",
    "bridge",
    "clock",
    "engine",
    "harbour",
    "ladder",
    "mirror",
    "organ",
    "pump",
    "roof",
    "tower",
    "wagon",
    "anchor",
    "barrel",
    "cabinet",
    "fountain",
    "gate",
    "kettle",
    "loom",
    "mill",
]
ADJECTIVES = [
    "ancient",
    "brave",
    "calm",
    "dusty",
    "eager",
    "faint",
    "gentle",
    "hollow",
    "icy",
    "jolly",
    "keen",
    "lofty",
    "mellow",
    "narrow",
    "odd",
    "proud",
    "quiet",
    "rusty",
    "sturdy",
    "tidy",
]
VERBS = ["load", "parse", "merge", "fetch", "store", "check"]
ERRORS = [
    "ValueError",
    "KeyError",
    "TypeError",
    "OSError",
    "TimeoutError",
    "IndexError",
    "RuntimeError",
]
# A statement and a question about it, in German, French and Spanish.
LANGUAGES = (
    ("Die Zimmernummer von {name} ist {number}.", "Was ist die Zimmernummer von {name}?"),
    ("Le numéro de chambre de {name} est {number}.", "Quel est le numéro de chambre de {name} ?"),
    (
        "El número de habitación de {name} es {number}.",
        "¿Cuál es el número de habitación de {name}?",
    ),
)
NOISE = "The grass is green. The sky is blue. The sun is yellow. Here we go. There and back again."


class Case(NamedTuple):
    messages: Messages
    answers: list[str]  # a right reply holds each; they are scored one by one
    reply_tokens: int = 40
    reply_prefix: str = ""


def _people(random: Random, count: int) -> list[str]:
    return random.sample([f"{a} {b}" for a in FIRST_NAMES for b in LAST_NAMES], count)


def _numbers(random: Random, count: int, digits: int = 4) -> list[str]:
    return list(map(str, random.sample(range(10 ** (digits - 1), 10**digits), count)))


def _planted(random: Random, prose: list[str], facts: list[str]) -> str:
    """Put the facts between the paragraphs, in order, and none in the last quarter."""
    paragraphs = list(prose)
    places = sorted(random.sample(range(len(prose) * 3 // 4), len(facts)))
    for place, fact in reversed(list(zip(places, facts, strict=True))):
        paragraphs.insert(place, fact)
    return "\n\n".join(paragraphs)


def _asking(text: str, question: str) -> Messages:
    return [{"role": "user", "content": f"{text}\n\n{question}"}]


def six_items(random: Random, prose: list[str]) -> Case:
    names = _people(random, 6)
    numbers = _numbers(random, 6)
    facts = [f"The extension of {a} is {b}." for a, b in zip(names, numbers, strict=True)]
    question = f"List the extensions of {', '.join(names[:5])} and {names[5]}."
    return Case(_asking(_planted(random, prose, facts), question), numbers, reply_tokens=110)


def pronoun(random: Random, prose: list[str]) -> Case:
    names = _people(random, 3)
    things = random.sample(THINGS, 3)
    cities = random.sample(CITIES, 3)
    facts = [f"{a} repaired the {b}." for a, b in zip(names, things, strict=True)]
    facts += [f"{a} was born in {b}." for a, b in zip(names, cities, strict=True)]
    asked = random.randrange(3)
    messages = _asking(_planted(random, prose, facts), f"Who repaired the {things[asked]}?")
    messages.append({"role": "assistant", "content": facts[asked]})
    messages.append({"role": "user", "content": "And where were they born?"})
    return Case(messages, [cities[asked]])


def corrected(random: Random, prose: list[str]) -> Case:
    thing = random.choice(THINGS)
    old, new = _numbers(random, 2)
    facts = [
        f"The serial number of the {thing} is {old}.",
        f"Correction: that was wrong. The correct serial number of the {thing} is {new}.",
    ]
    question = f"What is the correct serial number of the {thing}?"
    return Case(_asking(_planted(random, prose, facts), question), [new])


def code(random: Random, prose: list[str]) -> Case:
    names = random.sample([f"{verb}_{thing}" for verb in VERBS for thing in THINGS], 44)
    errors = [random.choice(ERRORS) for _ in names]
    functions = [
        f"def {name}(path, limit={random.randrange(100)}):\n    data = read(path)\n"
        f"    if len(data) > limit:\n        raise {error}(path)\n    return data"
        for name, error in zip(names, errors, strict=True)
    ]
    asked = random.randrange(32)
    question = f"Which exception does the function {names[asked]} raise?"
    return Case(_asking("\n\n\n".join(functions), question), [errors[asked]], reply_tokens=60)


def _records(random: Random, count: int) -> list[dict[str, str]]:
    columns = zip(_people(random, count), _numbers(random, count), strict=True)
    return [{"name": a, "extension": b, "city": random.choice(CITIES)} for a, b in columns]


def csv_row(random: Random, prose: list[str]) -> Case:
    records = _records(random, 160)
    table = "\n".join(",".join(row) for row in [records[0], *(x.values() for x in records)])
    asked = random.choice(records[:120])
    return Case(_asking(table, f"What is the extension of {asked['name']}?"), [asked["extension"]])


def json_record(random: Random, prose: list[str]) -> Case:
    records = _records(random, 80)
    text = "\n".join(map(json.dumps, records))
    asked = random.choice(records[:60])
    return Case(_asking(text, f"What is the extension of {asked['name']}?"), [asked["extension"]])


def other_language(random: Random, prose: list[str]) -> Case:
    statement, question = random.choice(LANGUAGES)
    records = _records(random, 100)
    text = " ".join(statement.format(name=x["name"], number=x["extension"]) for x in records)
    asked = random.choice(records[:75])
    return Case(_asking(text, question.format(name=asked["name"])), [asked["extension"]])


def needle(random: Random, kind: str, tokens: int, count: Callable[[str], int]) -> Case:
    """Hide one line among noise (``single_1``), or among lines like it (``multikey_2``, ``_3``)."""
    what = "uuid" if kind == "multikey_3" else "number"

    def pair() -> tuple[str, str]:
        if what == "uuid":
            key, value = (str(uuid.UUID(int=random.getrandbits(128), version=4)) for _ in "kv")
            return key, value
        words = random.choice(ADJECTIVES), random.choice(LAST_NAMES).lower(), random.choice(THINGS)
        return "-".join(words), _numbers(random, 1, digits=7)[0]

    def line(key: str, value: str) -> str:
        return f"One of the special magic {what}s for {key} is: {value}."

    key, value = pair()
    lines = []
    while tokens > 200:  # which the instructions and the reply take
        other_key, other_value = pair()
        if other_key != key:
            lines.append(NOISE if kind == "single_1" else line(other_key, other_value))
            tokens -= count(lines[-1]) + 1
    lines.insert(random.randrange(len(lines)), line(key, value))
    content = (
        f"A special magic {what} is hidden within the following text. Make sure to memorize it. "
        f"I will quiz you about the {what} afterwards.\n" + "\n".join(lines) + "\n"
        f"What is the special magic {what} for {key} mentioned in the provided text?"
    )
    prefix = f"The special magic {what} for {key} mentioned in the provided text is"
    return Case([{"role": "user", "content": content}], [value], 48, prefix)


TASKS = {
    task.__name__: task
    for task in (six_items, pronoun, corrected, code, csv_row, json_record, other_language)
}
NEEDLES = "single_1", "multikey_2", "multikey_3"
