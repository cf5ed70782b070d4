"""docs/serving.md: many clients, a late turn of a long chat, and a long run with bad requests.

    python benchmarks/serving.py FOLDER TEXT [--only SECTION ...]

FOLDER is saved or exported with recall. The servers are its own, on loopback.
`soak` needs schemathesis. It gives a copy of FOLDER a chat template with tools.
"""

import argparse
import collections
import contextlib
import itertools
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import openai
import peers
import psutil
import torch
from clients import with_tool_template
from quality import paragraphs

import sh_compile
from sh_compile.cli.text import read_text
from sh_compile.generation import Tokenizer
from sh_compile.layout.formats.folders import read_manifest

sys.path.append(str(Path(__file__).parents[1]))
from tests.generation import schemas
from tests.server.running import KEY, ServerProcess, client_of, serving, until

CLIENTS = 16
PROMPT = 4000
REPLY = 128
TURNS = 10
REQUESTS = 2000
GREEDY = {"model": "tiny", "temperature": 0, "extra_body": {"ignore_eos": True}}


@contextlib.contextmanager
def started(folder: str, *flags: str) -> Iterator[ServerProcess]:
    with (
        tempfile.TemporaryDirectory() as scratch,
        serving(folder, Path(scratch, "log"), "--max-batch", CLIENTS, *flags) as server,
    ):
        yield server


def resident(server: ServerProcess) -> float:
    return psutil.Process(server.process.pid).memory_info().rss / 1e6


def ticks(stream: Any) -> list[float]:
    """When each token came."""
    return [time.perf_counter() for _ in stream]


@contextlib.contextmanager
def started_llama_cpp(model: str) -> Iterator[Any]:
    """With a full cache for each client. Flash attention reads these prompts fastest."""
    program = peers.llama_cpp_source(peers.python_for("llama_cpp")) / "build/bin/llama-server"
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [program, "-m", peers.converted("llama_cpp", model, 8) / "model.gguf", "--port", port]
    command += [
        "-np",
        CLIENTS,
        "-c",
        CLIENTS * (PROMPT + 2 * REPLY),
        "-fa",
        "on",
        "-t",
        os.cpu_count(),
    ]
    command += ["--host", "127.0.0.1", "--cache-ram", 0, "--log-disable"]
    with subprocess.Popen(list(map(str, command))) as process:
        server = SimpleNamespace(process=process, client=client_of(f"http://127.0.0.1:{port}"))
        try:
            server.client.with_options(max_retries=8).completions.create(
                prompt="A", max_tokens=1, **GREEDY
            )
            yield server
        finally:
            process.kill()


def prompts_of(ids: list[int]) -> list[list[int]]:
    return [ids[n * PROMPT :][:PROMPT] for n in range(CLIENTS)]


def all_at_once(server: ServerProcess, ids: list[int]) -> None:
    def ask(prompt: list[int]) -> list[float]:
        options = {"max_tokens": REPLY, "stream": True, "timeout": 3600, **GREEDY}
        return ticks(server.client.completions.create(prompt=prompt, **options))

    with ThreadPoolExecutor(CLIENTS) as pool:
        start = time.perf_counter()
        times = list(pool.map(ask, prompts_of(ids)))
    rate = CLIENTS / (max(map(max, times)) - start)
    print(f"{rate:.3f} requests a second, {sum(map(len, times))} chunks, {resident(server):.0f} MB")
    for name, gaps in (
        ("first token", [own[0] - start for own in times]),
        ("between tokens", np.concatenate(list(map(np.diff, times)))),
    ):
        print(f"{name}: median, 99th percentile {np.percentile(gaps, [50, 99]).round(3)} s")


def llama_cpp(folder: str, ids: list[int]) -> None:
    with started_llama_cpp(read_manifest(folder).source) as server:
        all_at_once(server, ids)


def load(folder: str, ids: list[int]) -> None:
    prompt = prompts_of(ids)[0]
    steps = list[float]()
    lm = sh_compile.load(folder)
    cache = lm(torch.tensor([prompt[:-200]]), logits_to_keep=1).cache.select_rows([0] * CLIENTS)
    with started(folder, "--no-speculate") as server:  # as the peer and the offline batch decode
        all_at_once(server, ids)
        options = {"n": CLIENTS, "max_tokens": REPLY, "stream": True, **GREEDY}
        served = ticks(server.client.completions.create(prompt=prompt, **options))[
            2 * CLIENTS - 1 :
        ]

    def note(*_: object) -> bool:
        steps.append(time.perf_counter())
        return False

    tokens = torch.tensor([prompt] * CLIENTS)
    greedy = {"do_sample": False, "eos_token_id": None}
    lm.generate(
        tokens,
        attention_mask=torch.ones_like(tokens),
        cache=cache,
        max_new_tokens=REPLY,
        stopping_criteria=[note],
        **greedy,
    )
    share = (steps[-1] - steps[1]) / (served[-1] - served[0])
    print(f"with all rows decoding: {share:.2f} of the throughput of the same batch offline")


def turns(folder: str, ids: list[int]) -> None:
    tokenizer = Tokenizer.read(folder)
    messages = list[Any]()
    size = PROMPT // TURNS - 50

    def first_token(server: ServerProcess) -> float:
        start = time.perf_counter()
        options = {"max_tokens": 1, **GREEDY}
        usage = server.client.chat.completions.create(messages=messages, **options).usage
        print(f"{usage.prompt_tokens_details.cached_tokens} of {usage.prompt_tokens} tokens kept")
        return time.perf_counter() - start

    with started(folder) as warm, started(folder) as fresh:
        for turn in range(TURNS):
            messages.append(
                {"role": "user", "content": tokenizer.decode(ids[turn * size :][:size])}
            )
            if turn < TURNS - 1:
                options = {"model": "tiny", "temperature": 0, "max_tokens": 40}
                reply = warm.client.chat.completions.create(messages=messages, **options)
                messages.append(reply.choices[0].message)
        soon = first_token(warm)
        late = first_token(fresh)
    print(
        f"turn {TURNS} starts in {soon:.2f} s, and afresh in {late:.2f} s: {late / soon:.1f} times"
    )


def soak(folder: str, ids: list[int]) -> None:
    import hypothesis
    import schemathesis

    def send(number: int) -> str:
        chance = random.Random(number)
        if number % 10 == 0:
            headers = {"Authorization": f"Bearer {KEY}"}
            return f"malformed, {next(malformed).call(headers=headers, timeout=600).status_code}"
        if number % 10 in (2, 3, 4, 5):
            return chat(number, chance)
        prompt = ids[chance.randrange(len(ids) // 2) :][: chance.randint(1, 2 * budget)]
        count = 4000 if number % 10 == 1 else chance.randint(1, 16)
        with create(prompt=prompt, max_tokens=count, stream=True, **GREEDY) as stream:
            came = len(list(itertools.islice(stream, chance.randrange(4) if count > 16 else None)))
        return "abandoned" if count > 16 else "whole" if came == count else "CUT SHORT"

    def chat(number: int, chance: random.Random) -> str:
        """Ask for a call or for JSON, by a new schema. Some are refused, and some abandoned."""
        schema = schemas.draw(5 * number)  # an object's
        if chance.random() < 0.1:
            schema["not"] = {"required": ["x"]}
        text = tokenizer.decode(ids[chance.randrange(9) * 50 :][: chance.randint(1, 2 * budget)])
        options: dict[str, Any] = {"model": "tiny", "max_tokens": 128, "seed": number}
        options["messages"] = [{"role": "user", "content": text}]
        if number % 2:
            options["response_format"] = schemas.response_format(schema)
        else:
            options["tools"] = [
                {"type": "function", "function": {"name": "f", "parameters": schema}}
            ]
            options |= {"tool_choice": "required", "parallel_tool_calls": False}
        kind = "schema" if number % 2 else "tool"
        try:
            if chance.random() < 0.2:
                with server.client.chat.completions.create(stream=True, **options) as stream:
                    next(stream)
                return f"{kind}, abandoned"
            (choice,) = server.client.chat.completions.create(**options).choices
        except openai.APIStatusError as error:
            return f"{kind}, {error.status_code}"
        if choice.finish_reason == "length":
            return f"{kind}, cut off"
        calls = choice.message.tool_calls
        schemas.validate(calls[0].function.arguments if calls else choice.message.content, schema)
        return f"{kind}, valid"

    def draw(path: str) -> list[Any]:
        schema = schemathesis.openapi.from_url(f"{server.url}/openapi.json", headers=authorized)
        cases = list[Any]()
        wrong = schemathesis.GenerationMode.NEGATIVE
        settings = {"derandomize": True, "suppress_health_check": list(hypothesis.HealthCheck)}
        collect = hypothesis.given(schema[path]["POST"].as_strategy(wrong))(
            lambda x: cases.append(x)
        )
        hypothesis.settings(max_examples=REQUESTS // 20, deadline=None, **settings)(collect)()
        return cases

    budget = read_manifest(folder).layout.load().budgets[-1]
    tokenizer = Tokenizer.read(folder)
    with (
        with_tool_template(folder) as edited,
        started(edited) as server,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        authorized = {"Authorization": f"Bearer {KEY}"}
        create = server.client.completions.create
        malformed = itertools.cycle([*draw("/v1/completions"), *draw("/v1/chat/completions")])
        outcomes = collections.Counter[str]()
        sizes = []
        for start in range(0, REQUESTS, 200):
            outcomes.update(pool.map(send, range(start, start + 200)))
            until(lambda: not any(map(server.metric, ["rows_running", "requests_open"])))
            sizes.append(round(resident(server), 1))
        print(f"{dict(outcomes)}; no row is lost; MB after each 200: {sizes}")
        print(f"tracebacks in the log: {server.log.read_text().count('File ')}")


def main() -> None:
    sections = {section.__name__: section for section in (load, llama_cpp, turns, soak)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("text")
    parser.add_argument("--only", nargs="+", choices=sections, default=sections)
    args = parser.parse_args()
    warnings.filterwarnings("ignore", category=DeprecationWarning)
    ids = Tokenizer.read(args.folder).encode(paragraphs(read_text(args.text)))
    for name in args.only:
        sections[name](args.folder, ids)


if __name__ == "__main__":
    main()
