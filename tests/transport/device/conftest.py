import importlib.util
import subprocess
from pathlib import Path

import pytest

from tests.support.fleet import Remote, grid


@pytest.fixture(scope="session")
def libcuda(tmp_path_factory):
    """Triton's wheel carries CUDA's header."""
    triton = Path(importlib.util.find_spec("triton").origin).parent
    library = tmp_path_factory.mktemp("driver") / "libcuda.so.1"
    flags = ["-shared", "-fPIC", "-Wall", "-Werror", "-Wl,-soname,libcuda.so.1"]
    source, include = Path(__file__).with_name("libcuda.c"), triton / "backends/nvidia/include"
    subprocess.run(["cc", *flags, f"-I{include}", source, "-o", library], check=True)
    return str(library)


@pytest.fixture(scope="session")
def new_process(libcuda):
    def start():
        remote = Remote(kind="tests.transport.device.deferred_host:DeferredHost")
        remote.install(libcuda)
        return remote

    return start


@pytest.fixture(scope="session")
def deferred_processes(new_process):
    remotes = [new_process() for _ in range(2)]
    yield remotes
    for remote in remotes:
        remote.child.stop()


@pytest.fixture
def on_gpus(fleet, deferred_processes):
    """Starts "p0" on the deferred GPU 0 and "d0" on GPU 1, each in a process of its own."""

    def start(prefill=None, decode=None, gpu=None, decode_gpu=None, on=None, **options):
        hosts = on or deferred_processes
        for number, (role, shapes) in enumerate([("prefill", prefill), ("decode", decode)]):
            own = {**(gpu or {}), **((number and decode_gpu) or {})}
            device = f"cuda:{own.get('visible', [0, 1]).index(number)}"
            shapes = [{"form": "wrapped", "device": device, **shape} for shape in shapes or grid()]
            hosts[number].configure(own)
            fleet.start(role, f"{role[0]}0", shapes, on=hosts[number], **options)
        return hosts

    yield start
    for remote in deferred_processes:
        remote.close()
