"""Servers on loopback: ``sh-compile serve`` as a process, or the same parts in two threads."""

import contextlib
import http.client
import json
import re
import socket
import subprocess
import sys
import threading
import time

import openai
from prometheus_client.parser import text_string_to_metric_families

from sh_compile import server
from sh_compile.generation import CachePool

KEY = "for-this-test"


class Server:
    """A client's view of a server."""

    def __init__(self, port):
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self.client = client_of(self.url)

    def request(self, method, path, body=None, **headers):
        """Return the status and the body of the response. A dictionary is sent as JSON."""
        given = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
        given |= {name.replace("_", "-"): value for name, value in headers.items()}
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        with contextlib.closing(connection):
            connection.request(
                method, path, json.dumps(body) if isinstance(body, dict) else body, given
            )
            response = connection.getresponse()
            return response.status, response.read().decode()

    def metrics(self, key=KEY):
        _, text = self.request("GET", "/metrics", Authorization=f"Bearer {key}")
        return [x for family in text_string_to_metric_families(text) for x in family.samples]

    def metric(self, name):
        return sum(sample.value for sample in self.metrics() if sample.name.endswith(name))

    def stalled_client(self, body, missing=0):
        """Return a socket that has sent a completion but for some bytes, and reads nothing."""
        client = socket.socket()
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        client.connect(("127.0.0.1", self.port))
        text = json.dumps(body)
        client.sendall(
            f"POST /v1/completions HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {KEY}\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(text) + missing}\r\n\r\n"
            f"{text}".encode()
        )
        return client


class ServerProcess(Server):
    def __init__(self, process, log):
        self.process = process
        self.log = log
        until(lambda: "Listening" in log.read_text() or process.poll() is not None, 600)
        found = re.search(r"http://127.0.0.1:(\d+)", log.read_text())
        assert found, log.read_text()
        super().__init__(int(found[1]))


def client_of(url):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0, http_client=direct)


@contextlib.contextmanager
def serving(model, log, *arguments, launcher=(), env=None):
    command = [sys.executable, *launcher, "-m", "sh_compile", "serve", model, "--port", "0"]
    command += ["--name", "tiny", "--api-key", KEY, *arguments]
    with (
        log.open("w") as file,
        subprocess.Popen(list(map(str, command)), stdout=file, stderr=file, env=env) as process,
    ):
        try:
            yield ServerProcess(process, log)
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(40)
            process.kill()


@contextlib.contextmanager
def in_process(model, max_batch=3, **changed_settings):
    """Serve a loaded model, such as the fake one. Leaving the block stops it as a signal would."""
    pool = CachePool(model.engine, max_batch)
    scheduler = server.new_scheduler(model, pool, is_sharded=False)
    queue = server.RequestQueue()
    inputs = server.InputProcessor(model, max_new_tokens=10**6, pins_system_messages=True)
    settings = {"model_name": "tiny", "api_keys": (KEY,), "max_body": 20_000, "max_requests": 4}
    settings = server.ServerSettings(**settings | changed_settings)
    http_server = server.HttpServer(server.build_app(settings, inputs, scheduler, queue))
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)  # so that it is soon full
    view = Server(listener.getsockname()[1])
    view.commands = []  # all that the ranks of a sharded model would be sent

    def next_commands():
        commands = queue.take(timeout=0.001 if scheduler.has_work else 0.05)
        view.commands += commands
        return commands if threads[0].is_alive() else None

    threads = [
        threading.Thread(target=http_server.run, args=[[listener]], daemon=True),
        threading.Thread(
            target=server.run_scheduler, args=[scheduler, next_commands, queue.publish], daemon=True
        ),
    ]
    for thread in threads:
        thread.start()
    try:
        yield view
    finally:
        http_server.should_exit = True
        until(lambda: not any(thread.is_alive() for thread in threads), 30)


def until(condition, seconds=60):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end, "it never happened"
        time.sleep(0.02)
