"""Synthetic long-context tasks: documents, and the questions that are asked about them.

Most tasks insert made-up sentences (needles) into a passage of real text (the haystack). Published
figures rest on the order of the random draws.
"""

import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from transformers import PreTrainedTokenizerBase

from .needles import FIRST_NAMES, SURNAMES

AnswerKind = Literal["number", "person", "town", "word"]


class Fact(NamedTuple):
    """The template of a needle, whose answer is drawn at random."""

    prefix: str  # the sentence up to its answer
    question: str  # in the sentence's own words
    reworded: str  # the question in other words
    answer_kind: AnswerKind


FACTS = (
    Fact("The secret key of the iron vault is", "What is the secret key of the iron vault?",
         "Which number unlocks the vault?", "number"),
    Fact("The name of the lighthouse keeper is", "What is the name of the lighthouse keeper?",
         "Who looks after the lighthouse?", "person"),
    Fact("The telephone number of the bakery is", "What is the telephone number of the bakery?",
         "How can I phone the baker?", "number"),
    Fact("The royal astronomer was born in", "Where was the royal astronomer born?",
         "Which town is the birthplace of the king's astronomer?", "town"),
    Fact("The password of the north gate is", "What is the password of the north gate?",
         "Which word must one say to get through the northern gate?", "word"),
    Fact("The chess tournament was won by", "Who won the chess tournament?",
         "Who came first at chess?", "person"),
    Fact("The serial number of the telescope is", "What is the serial number of the telescope?",
         "Which digits identify the telescope?", "number"),
    Fact("The stolen violin was found in", "Where was the stolen violin found?",
         "In which town did the missing violin turn up?", "town"),
    Fact("The physician's parrot is called", "What is the physician's parrot called?",
         "What did the doctor name his bird?", "word"),
    Fact("The glass bridge was designed by", "Who designed the glass bridge?",
         "Which architect drew the plans for the bridge of glass?", "person"),
    Fact("The population of the island is", "What is the population of the island?",
         "How many people live on the island?", "number"),
    Fact("The copper mine lies near", "Where does the copper mine lie?",
         "Close to which town is copper dug?", "town"),
    Fact("The fastest racehorse is named", "What is the fastest racehorse named?",
         "Which horse is the quickest in a race?", "word"),
    Fact("The author of the banned pamphlet is", "Who is the author of the banned pamphlet?",
         "Who wrote the forbidden pamphlet?", "person"),
    Fact("The winning lottery ticket has the number",
         "What number has the winning lottery ticket?",
         "Which ticket got the prize in the lottery?", "number"),
    Fact("The wool market has moved to", "Where has the wool market moved to?",
         "In which town is wool sold now?", "town"),
    Fact("The admiral's submarine is called", "What is the admiral's submarine called?",
         "What name did the admiral give to his underwater boat?", "word"),
    Fact("The orchard was bought by", "Who bought the orchard?",
         "Who purchased the fruit trees?", "person"),
    Fact("The postal code of the monastery is", "What is the postal code of the monastery?",
         "Which zip code do letters to the monks need?", "number"),
    Fact("The annual kite festival is held in", "Where is the annual kite festival held?",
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
TOKENS_PER_NEEDLE = 100  # at least, so that the haystack stays mostly real text
MOST_NEEDLES = 20  # for the tasks that no list of words bounds
FEWEST_REPEATS = 2  # the number that COUNTS begins with
MEAN_REPEATS = 4
QUOTE_PREFIX_TOKENS = 20  # the beginning of a quotation, which the model is given
QUOTE_TARGET_TOKENS = 150  # the rest of it, which the model must produce


@dataclass(frozen=True)
class Question:
    """One question about a document, with what is needed to score a reply to it."""

    task: str
    text: str
    answers: tuple[str, ...] = ()  # a generated reply is right if it holds one of them
    reply_prefix: Sequence[int] = ()  # the tokens with which the reply is made to begin
    target: Sequence[int] = ()  # the tokens that should follow, for teacher-forced tasks
    depth: float | None = None  # the share of the document that comes before the answer


@dataclass(frozen=True)
class Document:
    """A context, which is prefilled once, and the questions that are asked about it."""

    tokens: list[int]
    questions: list[Question]


class DocumentBuilder:
    """Builds a task's document, as long as the haystack. Each public method is for one task."""

    def __init__(self, haystack: list[int], tokenizer: PreTrainedTokenizerBase, seed: int) -> None:
        self.haystack = haystack
        self.tokenizer = tokenizer
        self.rng = random.Random(seed)

    def facts(self) -> Document:
        """Insert unrelated facts, and ask for each twice: in its own words, and reworded."""
        facts = self.rng.sample(FACTS, self._num_needles(len(FACTS)))
        answers = [self._draw_answer(fact.answer_kind) for fact in facts]
        needles = [f"{fact.prefix} {answer}." for fact, answer in zip(facts, answers, strict=True)]
        tokens, depths = self._insert(needles)
        questions = []
        for fact, answer, depth in zip(facts, answers, depths, strict=True):
            prefix = self._encode(fact.prefix)
            questions += [
                Question("facts", fact.question, (answer,), reply_prefix=prefix, depth=depth),
                Question("reworded", fact.reworded, (answer,), depth=depth),
            ]
        return Document(tokens, questions)

    def look_alikes(self) -> Document:
        """Insert families of eight facts that differ in one word, and ask for each fact."""
        num_needles = self._num_needles(most=len(LOOK_ALIKES) * len(COLOURS))
        num_families = max(num_needles // len(COLOURS), 1)
        subjects = [
            family.format(colour) for family in LOOK_ALIKES[:num_families] for colour in COLOURS
        ]
        prefixes = [f"{subject.capitalize()} is" for subject in subjects]
        answers = [self._draw_answer("number") for _ in subjects]
        needles = [f"{prefix} {answer}." for prefix, answer in zip(prefixes, answers, strict=True)]
        tokens, depths = self._insert(needles)
        questions = [
            Question(
                "look-alike",
                f"What is {subject}?",
                answers=(answer,),
                reply_prefix=self._encode(prefix),
                depth=depth,
            )
            for subject, prefix, answer, depth in zip(
                subjects, prefixes, answers, depths, strict=True
            )
        ]
        return Document(tokens, questions)

    def chains(self) -> Document:
        """Ask two-hop questions: one needle names a captain's ship, and another its destination."""
        count = max(self._num_needles(2 * len(WORDS)) // 2, 1)
        captains = self.rng.sample(SURNAMES, count)
        ships = self.rng.sample(WORDS, count)
        towns = self.rng.sample(TOWNS, count)
        chains = list(zip(captains, ships, towns, strict=True))
        first_hops = [f"Captain {captain} commands the ship {ship}." for captain, ship, _ in chains]
        second_hops = [f"The ship {ship} is bound for {town}." for _, ship, town in chains]
        tokens, depths = self._insert(second_hops + first_hops)
        questions = [
            Question(
                "chain",
                f"Where is the ship of Captain {captain} bound for?",
                answers=(town,),
                reply_prefix=self._encode(f"Captain {captain} commands"),
                depth=depth,
            )
            for captain, town, depth in zip(captains, towns, depths[:count], strict=True)
        ]
        return Document(tokens, questions)

    def counts(self) -> Document:
        """Insert the same sentence two to six times, and ask how often it came."""
        birds = BIRDS[: max(self._num_needles(MOST_NEEDLES) // MEAN_REPEATS, 1)]
        needles = []
        questions = []
        for bird in birds:
            index = self.rng.randrange(len(COUNTS))
            count = index + FEWEST_REPEATS
            needles += [f"A {bird} flew past."] * count
            text = f"How many times did a {bird} fly past?"
            questions.append(Question("count", text, answers=(COUNTS[index], str(count))))
        tokens, _ = self._insert(needles)
        return Document(tokens, questions)

    def quotations(self) -> Document:
        """Ask the model to continue spans of the unchanged haystack, word for word."""
        length = len(self.haystack)
        span = QUOTE_PREFIX_TOKENS + QUOTE_TARGET_TOKENS
        if length < 2 * span:
            raise ValueError(f"passages of {length} tokens are too short to quote from")
        questions = []
        last_start = _before_last_tenth(length) - span
        for start in self._draw_positions(self._num_needles(MOST_NEEDLES), end=last_start):
            quotation = self.haystack[start : start + span]
            question = Question(
                "quotation",
                "Quote from the text above, word for word.",
                reply_prefix=quotation[:QUOTE_PREFIX_TOKENS],
                target=quotation[QUOTE_PREFIX_TOKENS:],
                depth=start / length,
            )
            questions.append(question)
        return Document(self.haystack, questions)

    def summary(self) -> Document:
        """Ask for a summary of the unchanged haystack."""
        return Document(self.haystack, [Question("summary", "Summarise the text above.")])

    def _num_needles(self, most: int) -> int:
        """Return how many needles the haystack has room for, from 1 to ``most``."""
        room = max(len(self.haystack) // TOKENS_PER_NEEDLE, 1)
        return min(room, most)

    def _draw_positions(self, count: int, end: int) -> list[int]:
        """Return one position in each of ``count`` equal ranges before ``end``, in random order."""
        first = len(self.haystack) // 50  # most policies keep the first tokens, whatever they are
        positions = [
            first + int((i + self.rng.random()) * (end - first) / count) for i in range(count)
        ]
        return self.rng.sample(positions, count)

    def _insert(self, needles: list[str]) -> tuple[list[int], list[float]]:
        """Return the document's tokens and each needle's depth. The last tenth gets no needle."""
        encoded = [self._encode(f"\n{needle}\n") for needle in needles]
        length = len(self.haystack)
        num_kept = length - sum(map(len, encoded))
        if num_kept < length // 4:
            raise ValueError(f"passages of {length} tokens are too short to plant facts in")
        tokens = self.haystack[:num_kept]
        positions = self._draw_positions(len(encoded), end=_before_last_tenth(num_kept))
        for position, ids in sorted(zip(positions, encoded, strict=True), reverse=True):
            tokens[position:position] = ids
        return tokens, [position / num_kept for position in positions]

    def _draw_answer(self, kind: AnswerKind) -> str:
        if kind == "number":
            return str(self.rng.randrange(10_000, 100_000))
        if kind == "person":
            return f"{self.rng.choice(FIRST_NAMES)} {self.rng.choice(SURNAMES)}"
        return self.rng.choice(TOWNS if kind == "town" else WORDS)

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)


def _before_last_tenth(length: int) -> int:
    """Return where a text's last tenth begins. Every policy keeps the newest tokens."""
    return length * 9 // 10


TASKS: dict[str, Callable[[DocumentBuilder], Document]] = {
    "facts": DocumentBuilder.facts,
    "reworded": DocumentBuilder.facts,
    "look-alike": DocumentBuilder.look_alikes,
    "chain": DocumentBuilder.chains,
    "quotation": DocumentBuilder.quotations,
    "count": DocumentBuilder.counts,
    "summary": DocumentBuilder.summary,
}


def build_documents(
    tasks: Sequence[str],
    haystacks: Sequence[list[int]],
    tokenizer: PreTrainedTokenizerBase,
    cases: int,
) -> Iterator[Document]:
    """Yield documents until each task has ``cases`` questions, or each haystack has one summary."""
    # Tasks with the same builder share their documents.
    for build in dict.fromkeys(TASKS[task] for task in tasks):
        most_documents = min(cases, len(haystacks)) if build is DocumentBuilder.summary else cases
        num_asked = Counter[str]()
        for seed in range(most_documents):
            document = build(DocumentBuilder(haystacks[seed % len(haystacks)], tokenizer, seed))
            questions = []
            for question in document.questions:
                if question.task in tasks and num_asked[question.task] < cases:
                    num_asked[question.task] += 1
                    questions.append(question)
            if not questions:
                break
            yield Document(document.tokens, questions)
