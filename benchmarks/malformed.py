"""docs/serving.md: the time and memory that it takes to refuse a malformed body of up to 4 MiB.

    python benchmarks/malformed.py FOLDER

FOLDER is an export with a chat template. Each body goes to a new server of the script's own, on
loopback, and the figure is how far that raises the server's peak memory. It needs Linux's /proc.
Exits with 1 if a body is not refused within a second and 50 MB.
"""

import argparse
import json
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from sh_compile.server.body import FEWEST_ELEMENTS

sys.path.append(str(Path(__file__).parents[1]))
from tests.server.running import ServerProcess, serving

ROOM = 2**22 - 200  # bytes
SECONDS = 1
MEGABYTES = 50


def repeated(item: str, count: int | None = None) -> str:
    """Return items with commas between them; by default as many as fit in a body."""
    return ",".join([item] * (count or ROOM // (len(item) + 1)))


def entries(value: str, count: int, prefix: str = "") -> str:
    return ",".join(f'"{prefix}{number}":{value}' for number in range(count))


def bodies() -> Iterator[tuple[str, str]]:
    """Yield a name and a body. One "under the limit" has few enough elements to be parsed."""
    half = FEWEST_ELEMENTS // 2 - 20
    seventh = FEWEST_ELEMENTS // 7 - 20
    text = ("The ferry crossed. " * ROOM)[: ROOM - 4] + "🐕"  # four bytes a character in Python
    message = json.dumps({"role": "user", "content": "word " * 36 + "🐕"}, ensure_ascii=False)
    user = '{"role":"user","content":"%s"}'
    prompts = {
        "900,000 ids and a null": f"[{repeated('300', 900_000)},null]",
        "2 million ids, the last too large": f"[{repeated('1', ROOM // 2 - 9)},999999999]",
        "2 million ids, then a bad field": f'[{repeated("1")}],"temperature":-1',
        "many lists of ids": f"[{repeated('[' + repeated('300', 17) + ']')}]",
        "empty lists": f"[{repeated('[]')}]",
        "empty lists, under the limit": f"[{repeated('[]', half)}]",
        "nulls, under the limit": f"[{repeated('null', 2 * half)}]",
        "floats": f"[{repeated('1.5')}]",
        "short strings": "[" + repeated('"ab"') + "]",
        "strings without commas": '""' * (ROOM // 2),
        "deep nesting": "[" * (ROOM // 2) + "]" * (ROOM // 2),
        "deep nesting, under the limit": "[" * 2 * half + "]" * 2 * half,
        "an endless string of escapes": '"' + '\\"' * (ROOM // 2),
        "a huge integer": "[" + "9" * ROOM + "]",
        "many large integers": f"[{repeated('9' * 4000)}]",
        "unknown keys": f'"a",{entries("1", 350_000, "x")}',
        "unknown keys, under the limit": f'"a",{entries("1", half, "x" * 46 + "🐕")}',
        "a huge key": f'"a","{text}":1',
        "a huge model name": f'"a","model":"{text}"',
        "a huge stop string": f'"a","stop":"{text}"',
        "a huge logit_bias": f'"a","logit_bias":{{{entries("1", 380_000)}}}',
        "a bad logit_bias, under the limit": f'"a","logit_bias":{{{entries("999", half, "x")}}}',
        "unknown ids in logit_bias": f'"a","n":128,"logit_bias":{{{entries("1", half, "9")}}}',
        "text, and unknown ids in logit_bias": (
            f'"{text[-3_400_000:]}","logit_bias":{{{entries("1", half, "9")}}}'
        ),
        "a huge key in logit_bias": f'"a","logit_bias":{{"{text}":1}}',
        "text, then an empty prompt": f'["{text}",""]',
        "text, then an unknown id": f'"{text}","logit_bias":{{"999999999":1}}',
        "text, then half a surrogate": f'"{text}\\ud800"',
        "text, then bad syntax": f'"{text}",,',
    }
    chats = {
        "100,000 empty messages": f"[{repeated('{}', 100_000)}]",
        "empty messages": f"[{repeated('{}')}]",
        "empty messages, under the limit": f"[{repeated('{}', half)}]",
        "empty parts, under the limit": f'[{{"role":"user","content":[{repeated("{}", half)}]}}]',
        "messages, the last one bad": f"[{repeated(message, seventh)},{{}}]",
        "a long message, then a bad role": f'[{user % text},{{"role":"x","content":""}}]',
        "a long message, then top_logprobs": f'[{user % text}],"top_logprobs":1',
    }
    for field, values in (("prompt", prompts), ("messages", chats)):
        for name, value in values.items():
            yield name, f'{{"{field}":{value}}}'


def megabytes(server: ServerProcess, field: str) -> float:
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.findall(rf"{field}:\s+(\d+) kB", status)[0]) * 1024 / 1e6


def refuse(server: ServerProcess, name: str, body: str) -> bool:
    """Send a body, print what it has cost, and return whether that meets the target."""
    path = "/v1/completions" if body.startswith('{"prompt"') else "/v1/chat/completions"
    data = body.encode()
    process = psutil.Process(server.process.pid)
    server.request("GET", "/health")
    Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # forgets the peak so far
    idle = megabytes(server, "VmRSS")
    cpu_before = sum(process.cpu_times()[:2])
    start = time.perf_counter()
    status, response = server.request("POST", path, data)
    seconds = time.perf_counter() - start
    cpu = sum(process.cpu_times()[:2]) - cpu_before
    growth = megabytes(server, "VmHWM") - idle
    print(
        f"{name:36} {len(data) / 1e6:4.1f} MB: {status} in {seconds:.2f} s ({cpu:.2f} of CPU), "
        f"{growth:3.0f} MB  {json.loads(response).get('error', {}).get('message', '')[:50]}"
    )
    return status in (400, 404) and seconds < SECONDS and growth < MEGABYTES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--only", default="", metavar="PATTERN", help="of the bodies' names")
    args = parser.parse_args()
    missed = []
    with tempfile.TemporaryDirectory() as scratch:
        for name, body in bodies():
            if re.search(args.only, name):
                with serving(args.folder, Path(scratch, "log"), "--max-batch", 1) as server:
                    if not refuse(server, name, body):
                        missed.append(name)
    sys.exit(f"missed: {'; '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
