"""``sh-compile serve`` as a process of its own, on loopback."""

import contextlib
import re
import subprocess
import sys
import time
import urllib.request

import openai
from prometheus_client.parser import text_string_to_metric_families

KEY = "for-this-test"


class Server:
    def __init__(self, process, log):
        self.process = process
        self.log = log
        until(lambda: "Listening" in log.read_text() or process.poll() is not None, 600)
        found = re.search(r"http://127.0.0.1:(\d+)", log.read_text())
        assert found, log.read_text()
        self.url = found[0]
        self.port = int(found[1])
        self.client = client_of(self.url)

    def metric(self, name):
        request = urllib.request.Request(f"{self.url}/metrics")
        request.add_header("Authorization", f"Bearer {KEY}")
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            families = text_string_to_metric_families(response.read().decode())
        return sum(s.value for family in families for s in family.samples if s.name.endswith(name))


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
            yield Server(process, log)
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(40)
            process.kill()


def until(condition, seconds=60):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end, "it never happened"
        time.sleep(0.02)
