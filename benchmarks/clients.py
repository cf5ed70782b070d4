"""docs/serving.md and docs/tools.md: schemas, questions, an agent's loop, and scoring.

    python benchmarks/clients.py FOLDER TEXT [--only SECTION ...] [--checkout PATH]

FOLDER is a chat model that is saved or exported with recall. The servers are its own, on loopback.
With `--checkout`, they run another version's source, to compare `questions` with it.
"""

import argparse
import collections
import contextlib
import itertools
import json
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil

import sh_compile
from sh_compile.cli.text import read_text
from sh_compile.generation import Tokenizer

sys.path.append(str(Path(__file__).parents[1]))
from tests.generation import schemas
from tests.server.running import KEY, ServerProcess, serving

SCHEMAS = 200
TIMED_SCHEMAS = 20
CLIENTS = 8
DOCUMENT = 4000  # tokens
QUESTIONS = [
    "Who is the text about?",
    "Where does it take place?",
    "Which people are named in it, and what does each of them do?",
    "When?",
    "What happens first?",
    "Is any sum of money mentioned? If so, say how much it is, and who pays it to whom.",
    "What is the weather like?",
    "How does it end?",
    "Give it a title.",
    "What would you ask its author, if you could ask just one thing?",
]
ANSWER = 32  # tokens at most
TURNS = 200
GREEDY = {"model": "tiny", "temperature": 0}
# ChatML with tools, for a model whose own template has none. Its calls are forced.
TEMPLATE = """\
{% if tools %}<|im_start|>system
You may call these functions: {{ tools | tojson }}<|im_end|>
{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>\
{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
PAGE = {"type": "object", "properties": {"page": {"type": "integer", "minimum": 0, "maximum": 999}}}
TOOL = {"name": "read", "description": "Read a page.", "parameters": PAGE | {"required": ["page"]}}
RESULT = 30  # tokens
SETTLING = 0.1  # seconds, in which the idle server hands freed memory back
CONTEXTS = [*range(20, 48), 700, 800]  # words; the last two are past a budget of 800 tokens


@contextlib.contextmanager
def started(
    folder: str | Path, checkout: str | None = None, flags: tuple[str, ...] = ()
) -> Iterator[ServerProcess]:
    env = os.environ | ({"PYTHONPATH": checkout} if checkout else {})
    launcher = ["-P"] * bool(checkout)  # or Python would look in the current directory first
    with (
        tempfile.TemporaryDirectory() as scratch,
        serving(folder, Path(scratch, "log"), *flags, launcher=launcher, env=env) as server,
    ):
        yield server


@contextlib.contextmanager
def with_tool_template(folder: str) -> Iterator[str]:
    """Yield a copy of a folder that has ``TEMPLATE`` as its chat template."""
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(folder, Path(scratch, "model"))
        (copy / "chat_template.jinja").write_text(TEMPLATE, encoding="utf-8")
        sh_compile.accept_edits(copy)
        yield str(copy)


def asking_for(schema: dict[str, Any]) -> list[dict[str, str]]:
    names = ", ".join(schema.get("properties", ["value"]))
    return [{"role": "user", "content": f"Describe a ferry as JSON, with: {names}."}]


def validity(args: argparse.Namespace) -> None:
    def ask(seed: int) -> str:
        schema = schemas.draw(seed)
        (choice,) = server.client.chat.completions.create(
            model="tiny",
            messages=asking_for(schema),
            response_format=schemas.response_format(schema),
            max_tokens=96,
            seed=seed,
        ).choices
        if choice.finish_reason == "length":
            return "cut off"
        schemas.validate(choice.message.content, schema)
        return "valid"

    with started(args.folder) as server, ThreadPoolExecutor(CLIENTS) as pool:
        print(dict(collections.Counter(pool.map(ask, range(SCHEMAS)))))


def steps(args: argparse.Namespace) -> None:
    """Each constrained reply is followed by a free one of as many tokens, to the same prompt."""

    def gaps(schema: dict[str, Any], **options: Any) -> list[float]:
        create = server.client.chat.completions.create
        stream = create(messages=asking_for(schema), stream=True, **GREEDY, **options)
        times = [time.perf_counter() for _ in stream]
        return [later - earlier for earlier, later in itertools.pairwise(times)]

    constrained: list[float] = []
    free: list[float] = []
    with started(args.folder, flags=("--no-speculate",)) as server:  # so that a token is a step
        for schema in map(schemas.draw, range(TIMED_SCHEMAS)):
            own = gaps(schema, response_format=schemas.response_format(schema), max_tokens=48)
            constrained += own
            free += gaps(schema, max_tokens=len(own) + 1, extra_body={"ignore_eos": True})
    means = [statistics.mean(each) * 1e3 for each in (constrained, free)]
    print(f"{len(free)} steps: {means[0]:.2f} ms constrained, {means[1]:.2f} ms free")
    print(f"a constrained step takes {means[0] / means[1]:.3f} times a free one")


def questions(args: argparse.Namespace) -> None:
    tokenizer, ids = tokenized(args)
    document = tokenizer.decode(ids[:DOCUMENT])
    seconds = []
    with started(args.folder, args.checkout) as server:
        for question in QUESTIONS:
            messages = [{"role": "user", "content": f"{document}\n\n{question}"}]
            start = time.perf_counter()
            reply = server.client.chat.completions.create(
                messages=messages, max_tokens=ANSWER, **GREEDY
            )
            seconds.append(time.perf_counter() - start)
            cached = reply.usage.prompt_tokens_details.cached_tokens
            print(f"{seconds[-1]:6.2f} s, {cached} cached: {reply.choices[0].message.content!r}")
    print(f"{len(QUESTIONS)} questions take {sum(seconds):.1f} s")


def agent(args: argparse.Namespace) -> None:
    """A first token's wait is the server's CPU time, which other programs do not disturb."""
    tokenizer, ids = tokenized(args)
    messages: list[Any] = [{"role": "user", "content": "Read the book, one page after the other."}]
    options = {"tools": [{"type": "function", "function": TOOL}], "parallel_tool_calls": False}
    options |= {"stream": True, "stream_options": {"include_usage": True}, **GREEDY}
    waits = []
    with with_tool_template(args.folder) as folder, started(folder) as server:
        process = psutil.Process(server.process.pid)
        for turn in range(TURNS):
            start = time.perf_counter()
            cpu_before = sum(process.cpu_times()[:2])
            stream = server.client.chat.completions.create(
                messages=messages, tool_choice="required", **options
            )
            first = next(stream)
            waits.append(sum(process.cpu_times()[:2]) - cpu_before)
            elapsed = time.perf_counter() - start
            *chunks, last = first, *stream
            (call,) = (x for chunk in chunks for x in chunk.choices[0].delta.tool_calls or ())
            assert "page" in json.loads(call.function.arguments)
            result = tokenizer.decode(ids[turn * RESULT :][:RESULT])
            messages.append({"role": "assistant", "tool_calls": [call.to_dict()]})
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
            time.sleep(SETTLING)
            memory = process.memory_info()
            print(
                f"turn {turn + 1}: {last.usage.prompt_tokens} tokens, "
                f"{last.usage.prompt_tokens_details.cached_tokens} cached, first token after "
                f"{waits[-1]:.2f} s of CPU ({elapsed:.2f} s), "
                f"{(memory.rss - memory.shared) / 1e6:.1f} MB besides mapped files",
                flush=True,
            )
    print(f"the last turn's first token takes {waits[-1] / waits[9]:.2f} times the tenth's")
    medians = [round(statistics.median(waits[n : n + 10]), 2) for n in range(0, TURNS, 10)]
    print(f"medians of ten turns, s: {medians}")


def harness(args: argparse.Namespace) -> None:
    """Score a text's next word with lm-evaluation-harness, in process and through the server."""
    import datasets
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.models.openai_completions import LocalCompletionsAPI
    from lm_eval.tasks import TaskManager

    def score(model: Any) -> list[float]:
        manager = TaskManager(include_defaults=False)
        found = lm_eval.simple_evaluate(
            model, tasks=[dict(task)], task_manager=manager, bootstrap_iters=0
        )
        result = found["results"]["next_word"]
        print(f"accuracy {result['acc,none']:.3f}, perplexity {result['perplexity,none']:.4f}")
        return [sample["filtered_resps"][0][0] for sample in found["samples"]["next_word"]]

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    os.environ["OPENAI_API_KEY"] = KEY
    tokenizer, ids = tokenized(args)
    words = tokenizer.decode(ids).split()
    items = [
        {"text": " ".join(words[100 * n :][:length]), "word": " " + words[100 * n + length]}
        for n, length in enumerate(CONTEXTS)
    ]
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "items.json")
        file.write_text(json.dumps(items), encoding="utf-8")
        task = {
            "task": "next_word",
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(file)}, "cache_dir": scratch},
            "test_split": "test",
            "output_type": "loglikelihood",
            "doc_to_text": "text",
            "doc_to_target": "word",
            "metric_list": [{"metric": "acc"}, {"metric": "perplexity"}],
        }
        own = score(HFLM(sh_compile.load(args.folder), tokenizer=args.folder, backend="causal"))
        with started(args.folder) as server:
            settings = {"tokenizer": args.folder, "tokenizer_backend": "huggingface"}
            url = f"{server.url}/v1/completions"
            served = score(LocalCompletionsAPI(base_url=url, model="tiny", **settings))
    largest = max(abs(one - other) for one, other in zip(own, served, strict=True))
    print(f"{len(own)} log-likelihoods differ by at most {largest:.2g}")


def tokenized(args: argparse.Namespace) -> tuple[Tokenizer, list[int]]:
    """Return the tokenizer, and the ids of some text from the middle of the file."""
    tokenizer = Tokenizer.read(args.folder)
    text = read_text(args.text)
    return tokenizer, tokenizer.encode(" ".join(text[len(text) // 2 :][:60_000].split()))


def main() -> None:
    sections = {
        section.__name__: section for section in (validity, steps, questions, agent, harness)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("text")
    parser.add_argument("--only", nargs="+", choices=sections, default=sections)
    parser.add_argument("--checkout")
    args = parser.parse_args()
    for name in args.only:
        sections[name](args)


if __name__ == "__main__":
    main()
