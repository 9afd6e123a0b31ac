"""SGLang's servers and its router, as commands and as HTTP clients."""

import contextlib
import json
import random
import re
import tempfile
from pathlib import Path

import requests

from tests.engines import cases
from tests.engines.servers import BUILT, MODEL, RELEASE, Server, free_port, program, wait_until

PAGE_SIZE = 16
ADMIN_KEY = "for-tests"
ON_A_CPU = f"""
    --device cpu --attention-backend torch_native --sampling-backend pytorch --grammar-backend none
    --dtype float32 --disable-overlap-schedule --max-total-tokens 4096 --context-length 1024
    --max-running-requests 4 --page-size {PAGE_SIZE} --chunked-prefill-size 128
    --mem-fraction-static 0.95
"""


def new_room():
    return random.randrange(1, 2**63)


def greedy(prompt, max_tokens=16, **more):
    given = {"text": prompt} if isinstance(prompt, str) else {"input_ids": prompt}
    return {**given, "sampling_params": {"temperature": 0, "max_new_tokens": max_tokens}, **more}


def _other_models(model, release):
    """A scheduler imports each of SGLang's models unless told not to, which takes seconds."""
    (folder,) = (BUILT / release).glob("lib/*/site-packages/sglang/srt/models")
    own = json.loads(Path(model, "config.json").read_text())["model_type"]
    own = {"gemma3_text": "gemma3_causal"}.get(own, own)
    return ",".join(path.stem for path in folder.glob("*.py") if path.stem != own)


def cpu_env(ranks=1, model=MODEL, release=RELEASE):
    return {
        "SGLANG_USE_CPU_ENGINE": "1",
        "SGLANG_CUDA_COREDUMP_BEFORE_CRASH": "0",  # or a crash takes a minute to end
        "SGLANG_DISABLED_MODEL_ARCHS": _other_models(model, release),
        "SGLANG_CPU_OMP_THREADS_BIND": "|".join(str(rank % 2) for rank in range(ranks)),
    }


class Engine(Server):
    def __init__(self, name, flags="", env=None, ranks=1, model=MODEL, release=RELEASE):
        port = free_port()
        command = f"""
            -m sglang.launch_server --host 127.0.0.1 --port {port} {ON_A_CPU}
            --sleep-on-idle --enable-metrics --load-snapshot-publish-interval 1
            --admin-api-key {ADMIN_KEY} {flags} --model-path
        """
        env = cpu_env(ranks, model, release) | (env or {})
        command = [program("python", release), *command.split(), model]
        super().__init__(f"sglang-{name}", command, port, env)

    def admin(self, path, **body):
        """Calls a route that needs the server's admin key."""
        key = {"Authorization": f"Bearer {ADMIN_KEY}"}
        answer = requests.post(self.url + path, json=body, headers=key, timeout=300)
        assert answer.ok, answer.text
        return answer

    def generate(self, prompt, max_tokens=16, **more):
        return self.post("/generate", greedy(prompt, max_tokens, **more)).json()

    def complete(self, prompt, max_tokens=16):
        return self.generate(prompt, max_tokens)["text"]

    def tokens_in_use(self):
        return sum(load["num_used_tokens"] for load in json.loads(self.get("/v1/loads"))["loads"])

    def running_requests(self):
        return sum(load["num_running_reqs"] for load in json.loads(self.get("/v1/loads"))["loads"])

    def metric(self, name, label=""):
        """The sum of its series that have `label`."""
        pattern = rf"^sglang:{name}\{{.*{label}.*\}} (\S+)$"
        return sum(map(float, re.findall(pattern, self.get("/metrics"), re.MULTILINE)))


class Site:
    """Makes servers that can reach each other through one backend.

    With `forks`, a server forks its subprocesses where SGLang would spawn them, and starts sooner.
    """

    def __init__(self, nats_url, backend="kvbus", model=MODEL, release=RELEASE, forks=True, **env):
        self._release = release
        self._backend = backend
        self._model = model
        self._switches = tempfile.TemporaryDirectory()
        self._env = {
            "KVBUS_NATS": nats_url,
            "PYTHONPATH": f"{Path(__file__).parents[3]}:{Path(__file__).parent / 'plugin'}",
            "TEST_BACKEND": backend,
            "TEST_SWITCHES": self._switches.name,
            **({"TEST_FORK": "1"} if forks else {}),
            **env,
        }

    def prefill(self, name="prefill", flags="", ranks=1):
        port = free_port()
        mode = f"prefill --disaggregation-bootstrap-port {port} {flags}"
        server = self._engine(name, mode, ranks)
        server.bootstrap_port = port
        return server

    def decode(self, name="decode", flags="", ranks=1):
        mode = f"decode --disaggregation-decode-retraction-backup cpu_tensor {flags}"
        return self._engine(name, mode, ranks)

    def single(self, name, flags=""):
        return Engine(name, flags, self._env, model=self._model)

    def is_on(self, switch):
        return Path(self._switches.name, switch).exists()

    @contextlib.contextmanager
    def switched_on(self, switch):
        """See plugin/kvbus_test_switches.py."""
        path = Path(self._switches.name, switch)
        path.touch()
        try:
            yield
        finally:
            path.unlink()

    def _engine(self, name, mode, ranks):
        flags = f"--disaggregation-transfer-backend {self._backend} --disaggregation-mode {mode}"
        return Engine(name, flags, self._env, ranks, self._model, self._release)


class Pair(cases.Pair):
    """Does a router's job: posts one body, with one room, to both servers."""

    def __init__(self, site, prefill, decode):
        super().__init__(prefill, decode)
        self.site = site
        self.bootstrap_port = prefill.bootstrap_port

    def post(self, prompt, max_tokens=16, **more):
        """Prefill's call and decode's."""
        bootstrap = {
            "bootstrap_host": "127.0.0.1",
            "bootstrap_port": self.bootstrap_port,
            "bootstrap_room": new_room(),
        }
        body = greedy(prompt, max_tokens, **bootstrap | more)
        return self.prefill.post("/generate", body), self.decode.post("/generate", body)

    def generate(self, prompt, max_tokens=16, **more):
        on_prefill, on_decode = self.post(prompt, max_tokens, **more)
        answer = on_decode.json()
        on_prefill.text()
        return answer

    def complete(self, prompt, max_tokens=16):
        return self.generate(prompt, max_tokens)["text"]

    @contextlib.contextmanager
    def stalled(self, prompt):
        with self.both_stalled(prompt) as (_, on_decode):
            yield on_decode
            # Only now may the KV flow. Any sooner, the request could end without being aborted.
            wait_until(lambda: not self.decode.tokens_in_use(), "decode to give up")

    @contextlib.contextmanager
    def both_stalled(self, prompt, **more):
        self.wait_until_no_pages_are_held()
        with self.site.switched_on("stall"):
            calls = self.post(prompt, **more)
            wait_until(lambda: all(self.pages_in_use()), "both servers to take pages")
            yield calls

    def generate_across_a_retraction(self, prompt, max_tokens, **more):
        """Decode drops the request's KV in mid-answer, as it does before it loads new weights."""
        body = {"temperature": 0, "max_new_tokens": max_tokens, "ignore_eos": True}
        on_prefill, on_decode = self.post(prompt, sampling_params=body, **more)
        on_prefill.text()
        wait_until(self.decode.running_requests, "decode to begin", every=0.01)
        self.decode.admin("/pause_generation", mode="retract")
        self.decode.admin("/continue_generation")
        return on_decode.json()

    def pages_in_use(self):
        return self.prefill.tokens_in_use(), self.decode.tokens_in_use()


def router(pair, prefill_host="127.0.0.1"):
    port, prefill_url = free_port(), pair.prefill.url.replace("127.0.0.1", prefill_host)
    command = f"""
        python -m sglang_router.launch_router --host 127.0.0.1 --port {port}
        --prometheus-host 127.0.0.1 --prometheus-port {free_port()}
        --pd-disaggregation --prefill {prefill_url} {pair.bootstrap_port} --decode {pair.decode.url}
    """
    return Server("sglang-router", command.split(), port, health="/readiness")
