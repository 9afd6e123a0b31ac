"""Real server processes, and HTTP calls to them."""

import contextlib
import http.client
import itertools
import json
import os
import signal
import socket
import subprocess
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

BUILT = Path(__file__).parents[2] / ".engines"
MODEL = str(BUILT / "model")
NATS_SERVER = BUILT / "nats-server"
RELEASE = os.environ.get("ENGINE_RELEASE", "")  # the one under test, such as vllm-0.36.0
LOGS = Path(os.environ.get("ENGINE_LOGS") or BUILT / "logs") / RELEASE
START_S = 600
_PORTS = itertools.count(20000)  # below those that the kernel gives to other sockets


def ends_of(engine):
    """The oldest and the newest release of an engine that kvbus supports."""
    return [name for name in os.environ["ENGINE_RELEASES"].split() if name.startswith(engine)]


def program(name, release=RELEASE):
    """A program in a release's venv, such as its `python`."""
    return BUILT / release / "bin" / name


def wait_until(condition, what, timeout=60, every=0.05):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what}")
        time.sleep(every)
    return result


def free_port():
    """A port that stays free while a server starts. The tests have the network to themselves."""
    return next(_PORTS)


class RequestFailed(Exception):
    """A server answered with an error, or not at all."""


class Call:
    """One HTTP request, a POST of JSON if it has a body. The answer is read in the background."""

    def __init__(self, url, body=None, method=None):
        target = urlsplit(url)
        self._connection = http.client.HTTPConnection(target.netloc)
        self._answer = Future()
        usual, content = ("GET", None) if body is None else ("POST", json.dumps(body))
        method = method or usual
        path = url.partition(target.netloc)[2]
        try:
            self._connection.request(method, path, content, {"Content-Type": "application/json"})
        except OSError as error:
            raise RequestFailed(f"{url}: {error}") from None
        self._socket = self._connection.sock
        threading.Thread(target=self._read, args=(url,), daemon=True).start()

    def text(self, timeout=300):
        return self._answer.result(timeout)

    def json(self, timeout=300):
        return json.loads(self.text(timeout))

    def hang_up(self):
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _read(self, url):
        try:
            with contextlib.closing(self._connection):
                response = self._connection.getresponse()
                text = response.read().decode()
            if response.status != 200:
                raise RequestFailed(f"status {response.status}: {text}")
            self._answer.set_result(text)
        except (OSError, http.client.HTTPException, RequestFailed) as error:
            self._answer.set_exception(RequestFailed(f"{url}: {error}"))


class Server:
    """A command that is to serve on `port`, in a process group of its own."""

    started = []  # noqa: RUF012 - for the report of a failed test

    def __init__(self, name, command, port, env=None, health="/health"):
        self.name = name
        self.url = f"http://127.0.0.1:{port}"
        self.log_path = LOGS / f"{name}.log"
        self._command = [str(word) for word in command]
        self._env = {**os.environ, **(env or {})}
        self._health = health
        self._process = None

    def start(self):
        self.log_path.parent.mkdir(parents=True, exist_ok=True)
        with self.log_path.open("a" if self._process else "w") as log:
            self._process = subprocess.Popen(
                self._command,
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        if self not in self.started:
            self.started.append(self)

    def wait_until_healthy(self):
        wait_until(self._is_healthy, f"{self.name} to start", START_S)

    def wait_for_exit(self):
        """The exit status of a server that is expected to refuse to start."""
        return self._process.wait(START_S)

    def signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def terminate(self):
        """As an orchestrator does it: only the first process is told."""
        self._process.terminate()

    def kill(self):
        if self._process:
            self.signal(signal.SIGKILL)
            self._process.wait()

    def restart(self):
        self.kill()
        self.start()
        self.wait_until_healthy()

    @contextlib.contextmanager
    def frozen(self):
        self.signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.signal(signal.SIGCONT)

    def get(self, path):
        return Call(self.url + path).text()

    def post(self, path, body):
        return Call(self.url + path, body)

    def log(self):
        return self.log_path.read_text(errors="replace")

    def log_tail(self, lines=40):
        return "\n".join(self.log().splitlines()[-lines:])

    def _is_healthy(self):
        if (status := self._process.poll()) is not None:
            raise RuntimeError(f"{self.name} exited with {status}:\n{self.log_tail()}")
        try:
            self.get(self._health)
        except RequestFailed:
            return False
        return True


@contextlib.contextmanager
def running(*servers):
    """Starts them side by side, waits until all are healthy, and kills them at the end."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # or they would outlive us
    with contextlib.ExitStack() as stack:
        for server in servers:
            stack.callback(server.kill)
            server.start()
        for server in servers:
            server.wait_until_healthy()
        yield


@contextlib.contextmanager
def traffic(ask, clients):
    """Calls `ask` again and again during the block, and gives a list of each answer or error."""
    answers, ended = [], threading.Event()

    def keep_asking():
        while not ended.is_set():
            try:
                answers.append(ask())
            except RequestFailed as error:
                answers.append(error)

    with ThreadPoolExecutor(clients) as pool:
        asking = [pool.submit(keep_asking) for _ in range(clients)]
        try:
            yield answers
        finally:
            ended.set()
    for client in asking:
        client.result()
