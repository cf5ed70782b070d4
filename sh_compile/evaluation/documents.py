"""Documents with something planted in them, and the questions that ask for it."""

import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from .facts import FIRST_NAMES, SURNAMES

# A fact up to its answer, a question in its own words, one in other words, and the answer's kind.
FACTS = (
    ("The secret key of the iron vault is", "What is the secret key of the iron vault?",
     "Which number unlocks the vault?", "number"),
    ("The name of the lighthouse keeper is", "What is the name of the lighthouse keeper?",
     "Who looks after the lighthouse?", "person"),
    ("The telephone number of the bakery is", "What is the telephone number of the bakery?",
     "How can I phone the baker?", "number"),
    ("The royal astronomer was born in", "Where was the royal astronomer born?",
     "Which town is the birthplace of the king's astronomer?", "town"),
    ("The password of the north gate is", "What is the password of the north gate?",
     "Which word must one say to get through the northern gate?", "word"),
    ("The chess tournament was won by", "Who won the chess tournament?",
     "Who came first at chess?", "person"),
    ("The serial number of the telescope is", "What is the serial number of the telescope?",
     "Which digits identify the telescope?", "number"),
    ("The stolen violin was found in", "Where was the stolen violin found?",
     "In which town did the missing violin turn up?", "town"),
    ("The physician's parrot is called", "What is the physician's parrot called?",
     "What did the doctor name his bird?", "word"),
    ("The glass bridge was designed by", "Who designed the glass bridge?",
     "Which architect drew the plans for the bridge of glass?", "person"),
    ("The population of the island is", "What is the population of the island?",
     "How many people live on the island?", "number"),
    ("The copper mine lies near", "Where does the copper mine lie?",
     "Close to which town is copper dug?", "town"),
    ("The fastest racehorse is named", "What is the fastest racehorse named?",
     "Which horse is the quickest in a race?", "word"),
    ("The author of the banned pamphlet is", "Who is the author of the banned pamphlet?",
     "Who wrote the forbidden pamphlet?", "person"),
    ("The winning lottery ticket has the number", "What number has the winning lottery ticket?",
     "Which ticket got the prize in the lottery?", "number"),
    ("The wool market has moved to", "Where has the wool market moved to?",
     "In which town is wool sold now?", "town"),
    ("The admiral's submarine is called", "What is the admiral's submarine called?",
     "What name did the admiral give to his underwater boat?", "word"),
    ("The orchard was bought by", "Who bought the orchard?",
     "Who purchased the fruit trees?", "person"),
    ("The postal code of the monastery is", "What is the postal code of the monastery?",
     "Which zip code do letters to the monks need?", "number"),
    ("The annual kite festival is held in", "Where is the annual kite festival held?",
     "In which town do people gather every year to fly kites?", "town"),
)  # fmt: skip
TOWNS = ("Velmora", "Tarnwick", "Osterby", "Quenham", "Lisgrave", "Drummel", "Yarrowby", "Zenforth")
WORDS = ("Marzipan", "Thimble", "Juniper", "Saffron", "Walnut", "Tornado", "Biscuit", "Cobalt")
COLOURS = ("red", "blue", "green", "yellow", "black", "white", "purple", "orange")
LOOK_ALIKES = (
    "the code of the {} locker",
    "the number of the {} taxi",
    "the weight of the {} crate",
)
BIRDS = ("heron", "swan", "falcon", "stork", "raven")
COUNTS = ("two", "three", "four", "five", "six")
QUOTED, CUE = 150, 20  # the tokens of a quotation, and of its beginning, which is given


@dataclass(frozen=True)
class Question:
    task: str
    text: str
    answers: tuple[str, ...] = ()  # a reply must hold one of them
    opening: Sequence[int] = ()  # with which the reply is made to begin
    expected: Sequence[int] = ()  # how the reply should go on, token for token
    depth: float | None = None  # the share of the document that comes before the answer


@dataclass(frozen=True)
class Document:
    tokens: list[int]
    questions: list[Question]


class Planter:
    """Makes documents of a passage's length. Each method is for one or two tasks."""

    def __init__(self, passage: list[int], tokenizer: Any, seed: int) -> None:
        self.passage = passage
        self.tokenizer = tokenizer
        self.rng = random.Random(seed)

    def facts(self) -> Document:
        chosen = self.rng.sample(FACTS, self._room(len(FACTS)))
        answers = [self._answer(kind) for *_, kind in chosen]
        tokens, depths = self._plant([f"{f[0]} {a}." for f, a in zip(chosen, answers, strict=True)])
        questions = []
        for (cue, own, other, _), answer, depth in zip(chosen, answers, depths, strict=True):
            questions.append(Question("facts", own, (answer,), self._encode(cue), depth=depth))
            questions.append(Question("reworded", other, (answer,), depth=depth))
        return Document(tokens, questions)

    def look_alikes(self) -> Document:
        """Families of eight facts that differ in one word."""
        families = LOOK_ALIKES[: max(self._room(24) // len(COLOURS), 1)]
        things = [family.format(colour) for family in families for colour in COLOURS]
        facts = [(thing, f"T{thing[1:]} is", self._answer("number")) for thing in things]
        tokens, depths = self._plant([f"{cue} {answer}." for _, cue, answer in facts])
        questions = [
            Question("look-alike", f"What is {thing}?", (answer,), self._encode(cue), depth=depth)
            for (thing, cue, answer), depth in zip(facts, depths, strict=True)
        ]
        return Document(tokens, questions)

    def chains(self) -> Document:
        """One fact says which ship a person commands, and another where that ship is bound."""
        count = max(self._room(2 * len(WORDS)) // 2, 1)
        links = list(
            zip(*(self.rng.sample(x, count) for x in (SURNAMES, WORDS, TOWNS)), strict=True)
        )
        ends = [f"The ship {ship} is bound for {town}." for _, ship, town in links]
        beginnings = [f"Captain {name} commands the ship {ship}." for name, ship, _ in links]
        tokens, depths = self._plant(ends + beginnings)
        questions = [
            Question(
                "chain",
                f"Where is the ship of Captain {name} bound for?",
                (town,),
                self._encode(f"Captain {name} commands"),
                depth=depth,
            )
            for (name, _, town), depth in zip(links, depths, strict=False)
        ]
        return Document(tokens, questions)

    def counts(self) -> Document:
        birds = BIRDS[: max(self._room(20) // 4, 1)]
        counts = [self.rng.randrange(len(COUNTS)) for _ in birds]
        sightings = [bird for bird, n in zip(birds, counts, strict=True) for _ in range(n + 2)]
        tokens, _ = self._plant([f"A {bird} flew past." for bird in sightings])
        questions = [
            Question("count", f"How many times did a {bird} fly past?", (COUNTS[n], str(n + 2)))
            for bird, n in zip(birds, counts, strict=True)
        ]
        return Document(tokens, questions)

    def quotations(self) -> Document:
        length = len(self.passage)
        questions = []
        if length < 2 * (CUE + QUOTED):
            raise ValueError(f"passages of {length} tokens are too short to quote from")
        for start in self._places(self._room(20), length * 9 // 10 - CUE - QUOTED):
            cue = self.passage[start : start + CUE]
            rest = self.passage[start + CUE :][:QUOTED]
            asked = "Quote from the text above, word for word."
            questions.append(Question("quotation", asked, (), cue, rest, start / length))
        return Document(self.passage, questions)

    def summary(self) -> Document:
        return Document(self.passage, [Question("summary", "Summarise the text above.")])

    def _room(self, most: int) -> int:
        """How many sentences may be planted, for the passage to stay mostly what it is."""
        return min(max(len(self.passage) // 100, 1), most)

    def _places(self, count: int, end: int) -> list[int]:
        """One in each of so many equal parts, in random order."""
        first = len(self.passage) // 50
        places = [
            first + int((i + self.rng.random()) * (end - first) / count) for i in range(count)
        ]
        return self.rng.sample(places, count)

    def _plant(self, sentences: list[str]) -> tuple[list[int], list[float]]:
        """The document, and the depth of each sentence. The last tenth gets none."""
        planted = [self._encode(f"\n{s}\n") for s in sentences]
        length = len(self.passage)
        if (own := length - sum(map(len, planted))) < length // 4:
            raise ValueError(f"passages of {length} tokens are too short to plant facts in")
        tokens = self.passage[:own]
        places = self._places(len(planted), own * 9 // 10)
        for place, ids in sorted(zip(places, planted, strict=True), reverse=True):
            tokens[place:place] = ids
        return tokens, [place / own for place in places]

    def _answer(self, kind: str) -> str:
        if kind == "number":
            return str(self.rng.randrange(10_000, 100_000))
        if kind == "person":
            return f"{self.rng.choice(FIRST_NAMES)} {self.rng.choice(SURNAMES)}"
        return self.rng.choice(TOWNS if kind == "town" else WORDS)

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)


TASKS: dict[str, Callable[[Planter], Document]] = {
    "facts": Planter.facts,
    "reworded": Planter.facts,
    "look-alike": Planter.look_alikes,
    "chain": Planter.chains,
    "quotation": Planter.quotations,
    "count": Planter.counts,
    "summary": Planter.summary,
}


def documents(
    tasks: Sequence[str], passages: Sequence[list[int]], tokenizer: Any, cases: int
) -> Iterator[Document]:
    """Enough for so many questions of each task. There is one summary of each passage at most."""
    for make in dict.fromkeys(TASKS[task] for task in tasks):
        asked = Counter[str]()
        for seed in range(min(cases, len(passages)) if make is Planter.summary else cases):
            document = make(Planter(passages[seed % len(passages)], tokenizer, seed))
            wanted = []
            for q in document.questions:
                asked[q.task] += 1
                wanted += [q] * (q.task in tasks and asked[q.task] <= cases)
            if not wanted:
                break
            yield Document(document.tokens, wanted)
