"""A GPU whose queued work runs late, behind the part of torch's interface that kvbus uses.

Its memory is the host's. Work runs when something waits for it, and otherwise at seeded moments,
or with seed 0 never. So a missing wait shows as wrong bytes. It also counts what kvbus asks of it,
and notes each thing that a guest in an engine's process must not do.
"""

import collections
import ctypes
import functools
import random
import threading
import types

import numpy as np

from kvbus.layout.memory import bytes_at
from kvbus.transport import copy
from kvbus.transport.copy.span import Span
from kvbus.transport.device.plans import Header, Row


class State:
    def __init__(self):
        self.driver = None  # the test's libcuda
        self.lock = threading.RLock()
        self.thread = threading.local()
        self.streams = []
        self.pinned = []  # address ranges
        self.reset(0)

    def reset(self, seed):
        for stream in self.streams:
            stream.done += len(stream.queue)
            stream.queue.clear()
        self.random = random.Random(seed) if seed else None
        self.counts = collections.Counter()
        self.misdeeds = []


gpu = State()


def _on_kvbus_thread():
    return threading.current_thread().name.startswith("kvbus-")


def call(function):
    """One call of torch's or of the driver's."""

    @functools.wraps(function)
    def counted(*args, **kwargs):
        with gpu.lock:
            if _on_kvbus_thread():
                gpu.counts["calls"] += 1
                if gpu.driver.test_thread_device() < 0:
                    thread = threading.current_thread().name
                    gpu.misdeeds.append(f"{function.__name__} on {thread}, which is not bound")
            while gpu.random and gpu.random.random() < 0.4:
                stream = gpu.random.choice(gpu.streams)
                stream.run_until(stream.done + min(1, len(stream.queue)))
            return function(*args, **kwargs)

    return counted


class Stream:
    def __init__(self, handle=0, device=None):
        self.is_kvbus = handle > 1 << 32  # made by the driver, and so nobody else's
        self.queue, self.done = collections.deque(), 0
        gpu.streams.append(self)

    def add(self, work):
        with gpu.lock:
            if _on_kvbus_thread() and not self.is_kvbus:
                gpu.misdeeds.append("it queued work on the engine's stream")
            self.queue.append(work)

    def run_until(self, count):
        with gpu.lock:
            while self.done < count:
                self.done += 1
                self.queue.popleft()()

    def run(self):
        self.run_until(self.done + len(self.queue))

    @call
    def record_event(self):
        return Event(self, self.done + len(self.queue))


class Event(collections.namedtuple("Event", "stream count")):
    @call
    def query(self):
        return self.stream.done >= self.count

    @call
    def synchronize(self):
        if _on_kvbus_thread() and not self.stream.is_kvbus:
            gpu.misdeeds.append("it waited for the engine's stream")
        self.stream.run_until(self.count)


engine_stream = Stream()


def current_stream(device=None):
    return getattr(gpu.thread, "stream", engine_stream)


class Device(collections.namedtuple("Device", "type index")):
    @classmethod
    def named(cls, name):
        kind, _, index = name.partition(":")
        return cls(kind, int(index) if index else None)


class Tensor:
    def __init__(self, array, device):
        self.array, self.device = array, device

    def __len__(self):
        return len(self.array)

    def data_ptr(self):
        return self.array.ctypes.data

    def numpy(self):
        assert self.device.type == "cpu"
        return self.array

    @call
    def __getitem__(self, index):
        if isinstance(index, slice):
            return Tensor(self.array[index], self.device)
        result = empty(len(index), device=self.device)
        current_stream().add(lambda: np.take(self.array, index, out=result.array))
        return result

    @call
    def copy_(self, source, non_blocking):
        if self.device.type == source.device.type == "cpu":
            self.array[...] = source.array
        else:
            gpu.counts["copied bytes"] += self.array.nbytes
            current_stream().add(lambda: np.copyto(self.array, source.array))

    def to(self, where, non_blocking):
        result = Tensor(np.full_like(self.array, -1), Device.named(where))
        result.copy_(self, non_blocking)
        return result


@call
def empty(size, dtype=None, device=None, pin_memory=False):
    tensor = Tensor(np.full(size, 0xDD, np.uint8), Device("cpu", None) if pin_memory else device)
    if pin_memory:
        gpu.pinned.append((tensor.data_ptr(), size, tensor))  # kept, as torch's cache would
    else:
        gpu.counts["allocations"] += 1
        gpu.counts["allocated bytes"] += size
    return tensor


def as_tensor(pointer, device):
    interface = pointer.__cuda_array_interface__
    return Tensor(bytes_at(interface["data"][0], interface["shape"][0]), device)


class Kernel:
    """Queues a Triton kernel, to run in the interpreter. `stand_in` can run in its place."""

    def __init__(self, kernel):
        self.kernel, self.stand_in = kernel, None

    def __getitem__(self, grid):
        @call
        def launch(plan, **options):
            gpu.counts["launches"] += 1
            gpu.counts["most programs"] = max(gpu.counts["most programs"], *grid)
            run = self.stand_in or functools.partial(self.kernel[grid], **options)
            current_stream().add(lambda: run(plan))

        return launch


def copy_with_c_loop(address):
    """Carries out a plan a hundred times faster than the interpreter, and counts its host bytes."""
    plan = bytes_at(address, 1 << 20).view(np.int64)
    rows = plan[Header.SIZE :][: plan[Header.ROUTES] * Row.SIZE].reshape(-1, Row.SIZE)
    for row in rows:
        word, first, end, heads, item_words = row[: Row.PLACE].tolist()
        count, spans = -(-end // (heads * item_words)), []
        for listed, at in (
            (Header.TARGET_LIST, Row.TARGET_ARRAY),
            (Header.SOURCE_LIST, Row.SOURCE_ARRAY),
        ):
            start, first_row, page_rows = plan[listed : listed + 3].tolist()
            pages = bytes_at(address + 8 * start, 8 * -(-(first_row + count) // page_rows))
            table = np.array([[*row[at : at + 4], heads, item_words * word]])
            spans.append(Span(table, pages.view(np.int64), page_rows, first_row, count))
            if any(0 <= row[at] + first * word - base < size for base, size, _ in gpu.pinned):
                gpu.counts["bytes through the host"] += (end - first) * word
        copy.copy(*spans, first * word, end * word)


def torch_module(library):
    """What stands for `torch`, in a process that has loaded the test's libcuda."""
    gpu.driver = ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
    cuda = types.SimpleNamespace(
        ExternalStream=Stream,
        current_stream=current_stream,
        set_stream=call(lambda stream: setattr(gpu.thread, "stream", stream)),
        set_device=call(lambda device: None),
        get_device_properties=lambda name: types.SimpleNamespace(multi_processor_count=132),
    )
    torch = types.ModuleType("torch")
    vars(torch).update(Tensor=Tensor, uint8=np.uint8, empty=empty, as_tensor=as_tensor)
    vars(torch).update(device=Device.named, get_device_module=lambda device: cuda)
    torch.version = types.SimpleNamespace(hip=None)
    return torch
