"""Compiled, on two ranks, and as two replicas behind the nginx of docs/serving.md."""

import contextlib
import os
import re
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import sh_compile
from ..distributed.test_sharding import LOOPBACK
from .running import client_of, serving, until
from .test_http import GREEDY, LETTERS, STORY

pytestmark = pytest.mark.slow

TORCHRUN = ["-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
TORCHRUN += ["--local-addr=127.0.0.1", "--nproc-per-node=2"]
LAUNCHES = {
    "compiled": ([], []),
    "sharded": (["--tensor-parallel", "--backend", "eager"], TORCHRUN),
}


def user(text):
    return {"role": "user", "content": text}


@pytest.mark.parametrize("launch", LAUNCHES)
def test_replies_are_those_of_the_export(launch, folder_model, exported, tmp_path):
    flags, launcher = LAUNCHES[launch]
    session = sh_compile.Session(exported)
    chats = [[user(STORY[100 * n :][: 30 + 50 * n])] for n in range(5)]
    flags = [*flags, "--budget", 90, "--max-batch", 3]
    env = os.environ | LOOPBACK
    with serving(folder_model, tmp_path / "log", *flags, launcher=launcher, env=env) as server:
        create = server.client.chat.completions.create
        with ThreadPoolExecutor(5) as pool:
            replies = list(pool.map(lambda chat: create(messages=chat, **GREEDY), chats))
        last = create(messages=chats[0], stream=True, **GREEDY | {"max_tokens": 200})
        server.process.terminate()
        assert len(list(last)) == 200
    texts = [reply.choices[0].message.content for reply in replies]
    assert texts == session.generate(chats, 20, logit_bias=LETTERS)
    assert "Compiling" not in server.log.read_text().partition("Listening")[2]


@pytest.mark.skipif(not shutil.which("nginx"), reason="needs nginx")
def test_a_conversation_stays_on_its_replica(exported, tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "serving.md").read_text(encoding="utf-8")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with contextlib.ExitStack() as stack:
        replicas = [stack.enter_context(serving(exported, tmp_path / name)) for name in "ab"]
        ports = iter([*(replica.port for replica in replicas), port])
        documented = re.search(r"```nginx\n(.*?)```", page, re.DOTALL)[1]
        sites = re.sub(r"[\d.]+:\d+", lambda _: f"127.0.0.1:{next(ports)}", documented)
        kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
        own = "".join(f"{kind}_temp_path {tmp_path}/{kind};" for kind in kinds)
        (config := tmp_path / "nginx.conf").write_text(
            f"user {tmp_path.owner()} {tmp_path.group()};"
            f"daemon off; master_process off; pid {tmp_path}/pid; events {{}}"
            f"http {{ access_log off; {own} {sites} }}"
        )
        nginx = stack.enter_context(subprocess.Popen(["nginx", "-e", "stderr", "-c", config]))
        stack.callback(nginx.terminate)
        until((tmp_path / "pid").exists)

        create = client_of(f"http://127.0.0.1:{port}").chat.completions.create
        for number in range(16):
            messages = []
            seen = 0
            for turn in range(3):
                messages.append(user(STORY[100 * number + 30 * turn :][:30]))
                header = {"X-Conversation": f"chat-{number}"}
                reply = create(messages=messages, extra_headers=header, **GREEDY)
                assert reply.usage.prompt_tokens_details.cached_tokens >= seen
                messages.append(reply.choices[0].message)
                seen = 30  # what a checkpoint has at least, wherever the recall point is
        assert all(replica.metric("replies_total") for replica in replicas)
