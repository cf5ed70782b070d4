"""Made-up chats whose replies can be checked: each asks for something that stands far back.

A task is a function from a random generator and some paragraphs of prose to a few cases, which
ask about one document.
"""

import hashlib
import json
from random import Random
from typing import NamedTuple

from questions import Messages

PER_DOCUMENT = 5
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
FIRMS = [
    "Brightwell",
    "Corvex",
    "Dunmore",
    "Halcyon",
    "Kestrel",
    "Lumina",
    "Meridian",
    "Novatek",
    "Pellucid",
    "Summit",
    "Veltrano",
    "Zenith",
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
    "MemoryError",
    "OverflowError",
    "PermissionError",
    "EOFError",
    "BufferError",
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


class Case(NamedTuple):
    messages: Messages
    answers: list[str]  # a right reply holds each; they are scored one by one
    shared: str  # other cases have the same prompt up to the end of this text
    reply_tokens: int = 40
    reply_prefix: str = ""

    @property
    def digest(self) -> str:
        """A name that changes with the case, so that no result outlives it."""
        return hashlib.sha256(json.dumps(self).encode()).hexdigest()[:16]


def _people(random: Random, count: int) -> list[str]:
    return random.sample([f"{a} {b}" for a in FIRST_NAMES for b in LAST_NAMES], count)


def _numbers(random: Random, count: int) -> list[str]:
    return list(map(str, random.sample(range(1000, 10000), count)))


def _planted(random: Random, prose: list[str], facts: list[str]) -> str:
    """Put the facts between the paragraphs, in order, and none in the last quarter."""
    paragraphs = list(prose)
    places = sorted(random.sample(range(len(prose) * 3 // 4), len(facts)))
    for place, fact in reversed(list(zip(places, facts, strict=True))):
        paragraphs.insert(place, fact)
    return "\n\n".join(paragraphs)


def _asking(text: str, question: str, answers: list[str], reply_tokens: int = 40) -> Case:
    return Case([{"role": "user", "content": f"{text}\n\n{question}"}], answers, text, reply_tokens)


def six_items(random: Random, prose: list[str]) -> list[Case]:
    extensions = dict(zip(_people(random, 9), _numbers(random, 9), strict=True))
    facts = [f"The extension of {name} is {number}." for name, number in extensions.items()]
    text = _planted(random, prose, facts)
    cases = []
    for _ in range(PER_DOCUMENT):
        names = random.sample(list(extensions), 6)
        question = f"List the extensions of {', '.join(names[:5])} and {names[5]}."
        cases.append(_asking(text, question, [extensions[x] for x in names], reply_tokens=110))
    return cases


def pronoun(random: Random, prose: list[str]) -> list[Case]:
    names = _people(random, PER_DOCUMENT)
    things = random.sample(THINGS, PER_DOCUMENT)
    cities = random.sample(CITIES, PER_DOCUMENT)
    repairs = [f"{a} repaired the {b}." for a, b in zip(names, things, strict=True)]
    births = [f"{a} was born in {b}." for a, b in zip(names, cities, strict=True)]
    text = _planted(random, prose, random.sample(repairs + births, 2 * PER_DOCUMENT))
    cases = []
    for thing, repair, city in zip(things, repairs, cities, strict=True):
        case = _asking(text, f"Who repaired the {thing}?", [city])
        case.messages.append({"role": "assistant", "content": repair})
        case.messages.append({"role": "user", "content": "And where were they born?"})
        cases.append(case)
    return cases


def corrected(random: Random, prose: list[str]) -> list[Case]:
    things = random.sample(THINGS, PER_DOCUMENT)
    numbers = iter(_numbers(random, 2 * PER_DOCUMENT))
    facts = [f"The serial number of the {thing} is {next(numbers)}." for thing in things]
    right = dict(zip(random.sample(things, PER_DOCUMENT), numbers, strict=True))
    facts += [
        f"Correction: the serial number of the {thing} was wrong. The correct one is {number}."
        for thing, number in right.items()
    ]
    text = _planted(random, prose, facts)
    return [
        _asking(text, f"What is the correct serial number of the {thing}?", [right[thing]])
        for thing in things
    ]


def asked_before(random: Random, prose: list[str]) -> list[Case]:
    """Ask about a second text in the words in which an earlier turn asked about the first."""
    people = list(zip(_people(random, 8), _numbers(random, 8), strict=True))
    facts = [f"{name} can be reached on extension {number}." for name, number in people]
    first = _planted(random, prose[:5], facts[:3])
    second = _planted(random, prose[5:], facts[3:])
    question = "According to the text above, which number do I dial to speak to {}?"
    name, number = people[0]
    earlier_turn = [
        {"role": "user", "content": f"{first}\n\n{question.format(name)}"},
        {"role": "assistant", "content": f"Dial {number}."},
    ]
    cases = [_asking(second, question.format(name), [number]) for name, number in people[3:]]
    return [case._replace(messages=earlier_turn + case.messages) for case in cases]


def two_steps(random: Random, prose: list[str]) -> list[Case]:
    """One fact names a person's employer, and another says where that firm is."""
    names = _people(random, PER_DOCUMENT)
    firms = random.sample(FIRMS, PER_DOCUMENT)
    cities = random.sample(CITIES, PER_DOCUMENT)
    jobs = [f"{a} is employed by {b}." for a, b in zip(names, firms, strict=True)]
    offices = [f"{a} has its head office in {b}." for a, b in zip(firms, cities, strict=True)]
    text = _planted(random, prose, random.sample(jobs + offices, 2 * PER_DOCUMENT))
    return [
        _asking(text, f"Who employs {name}, and in which city is that firm's head office?", [city])
        for name, city in zip(names, cities, strict=True)
    ]


def code(random: Random, prose: list[str]) -> list[Case]:
    names = random.sample([f"{verb}_{thing}" for verb in VERBS for thing in THINGS], 44)
    errors = {name: random.choice(ERRORS) for name in names}
    text = "\n\n\n".join(
        f"def {name}(path, limit={random.randrange(100)}):\n    data = read(path)\n"
        f"    if len(data) > limit:\n        raise {error}(path)\n    return data"
        for name, error in errors.items()
    )
    return [
        _asking(text, f"Which exception does the function {name} raise?", [errors[name]])
        for name in random.sample(names[:32], PER_DOCUMENT)
    ]


def _records(random: Random, count: int) -> list[dict[str, str]]:
    columns = zip(_people(random, count), _numbers(random, count), strict=True)
    return [{"name": a, "extension": b, "city": random.choice(CITIES)} for a, b in columns]


def _asking_for_extensions(
    random: Random, text: str, records: list[dict[str, str]], question: str
) -> list[Case]:
    """Ask about some of the records, and none of the last quarter."""
    return [
        _asking(text, question.format(**record), [record["extension"]])
        for record in random.sample(records[: len(records) * 3 // 4], PER_DOCUMENT)
    ]


def csv_row(random: Random, prose: list[str]) -> list[Case]:
    records = _records(random, 160)
    table = "\n".join(",".join(row) for row in [records[0], *(x.values() for x in records)])
    return _asking_for_extensions(random, table, records, "What is the extension of {name}?")


def json_record(random: Random, prose: list[str]) -> list[Case]:
    records = _records(random, 80)
    text = "\n".join(map(json.dumps, records))
    return _asking_for_extensions(random, text, records, "What is the extension of {name}?")


def other_language(random: Random, prose: list[str]) -> list[Case]:
    statement, question = random.choice(LANGUAGES)
    records = _records(random, 100)
    text = " ".join(statement.format(name=x["name"], number=x["extension"]) for x in records)
    return _asking_for_extensions(random, text, records, question)


TASKS = {
    task.__name__: task
    for task in (
        six_items,
        pronoun,
        corrected,
        asked_before,
        two_steps,
        code,
        csv_row,
        json_record,
        other_language,
    )
}
