"""Ranks whose pools are on "cuda:N" of the deferred GPU. It takes a process of its own."""

import ctypes
import gc
import sys
import threading

import numpy as np

from kvbus.transport.copy.span import Span
from kvbus.transport.device import accelerators, kernels, lane, plans
from kvbus.transport.device.base import Work
from kvbus.transport.device.emulated import EmulatedDevice
from tests.support import direct
from tests.support.host import PATIENCE_S, Host, until
from tests.transport.device import deferred
from tests.transport.device.deferred import gpu

_finish, _write = Work.finish, direct._Writer.write


class DeferredHost(Host):
    def install(self, library):
        sys.modules["torch"] = deferred.torch_module(library)
        kernels.INTERPRETED = False
        kernels.copy_span, kernels.sum_span = map(
            deferred.Kernel, (kernels.copy_span, kernels.sum_span)
        )
        accelerators.Gpu.tile_words = EmulatedDevice.tile_words  # or the interpreter would crawl

    def configure(self, settings):
        """For the next ranks. All that is left out goes back to what it was."""
        self.close()
        self.banks = []
        gpu.reset(settings.get("seed", 0))
        gpu.pinned.clear()
        visible = settings.get("visible", [0, 1])
        (ctypes.c_int * 8).in_dll(gpu.driver, "test_visible")[: len(visible)] = visible
        _variable("visible_count").value = len(visible)
        _variable("peer_access").value = settings.get("peer_access", True)
        _variable("refusals").value = 0
        kernels.copy_span.stand_in = deferred.copy_with_c_loop if settings.get("fast") else None
        lane.BLOCK_BYTES = settings.get("block_bytes", 16 << 20)
        plans.PLAN_BYTES = settings.get("plan_bytes", 1 << 20)
        direct._Writer.write = _write
        skipped = settings.get("without_wait")

        def finish(work):
            caller = sys._getframe(1)
            if [caller.f_code.co_filename, caller.f_lineno] != skipped:
                _finish(work)

        Work.finish = finish

    def counts(self):
        """Since the last call."""
        counts, allocations = dict(gpu.counts), _variable("allocations")
        counts["allocations"] = counts.get("allocations", 0) + allocations.value
        counts["engine operations"] = len(direct.written)
        gpu.counts.clear()
        direct.written.clear()
        allocations.value = 0
        return counts

    def misdeeds(self):
        return gpu.misdeeds + ["the driver refused a call"] * _variable("refusals").value

    def driver_holds(self):
        """Handles, address ranges, descriptors and mappings of shared GPU memory."""
        gc.collect()
        return gpu.driver.test_held() + self.files_held("memfd:test-gpu")

    def registered_on(self):
        (transport,) = self.managers[0]._actor.viewer.driver._shared.transports._open.values()
        return sorted({region.device for region in transport._state.regions})

    def expect_writes_in_pairs(self):
        """No engine write of pages goes on until another has started beside it."""
        pair = threading.Barrier(2, timeout=PATIENCE_S / 4)

        def write(writer, batch, overdue):
            if gpu.driver.test_thread_device() < 0:
                gpu.misdeeds.append("an engine was entered on a thread that is not bound")
            if batch.size.sum() > 16 and not gpu.counts["pairs of writes"]:
                pair.wait()
                gpu.counts["pairs of writes"] = 1
            _write(writer, batch, overdue)

        direct._Writer.write = write

    # ---- An engine whose own kernels are still queued ----

    def run_engine(self):
        deferred.engine_stream.run()

    def send_behind_kernels(self, room, num_tokens, how):
        bank, sender = self.rooms[room][0]
        lists = bank.lists_for(num_tokens, room)
        deferred.engine_stream.add(lambda: bank.fill(room, lists, num_tokens, 0))
        sender.init(num_tokens, 0)
        sender.send(self._listed(lists["kv"], how), ready=self._event(how))

    def init_behind_kernels(self, room, num_tokens, how):
        """As vLLM does, it has queued a kernel that zeroes the pages."""
        bank, receiver = self.rooms[room][0]
        lists = bank.lists_for(num_tokens, room + 1)

        def zero():
            for tracked in bank.tracked:
                tracked.view[lists["kv"]] = 0

        bank.expect(room, lists, num_tokens, 0)
        deferred.engine_stream.add(zero)
        receiver.init(self._listed(lists["kv"], how), num_tokens, 0, ready=self._event(how))

    def give_list(self, room, pages):
        _, handle = self.rooms[room][0]
        if self.managers[0].role == "prefill":
            handle.init()
            handle.send(self._listed(pages, "list"))
        else:
            handle.init(self._listed(pages, "list"))

    def await_polls(self, count):
        """Until kvbus has asked the GPU so many more times."""
        before = gpu.counts["calls"]
        until(lambda: gpu.counts["calls"] >= before + count, "polls of an event")

    def work_left_by_an_error(self):
        """How much is still queued when a caller hears that its launch failed halfway."""
        copier, memory = (
            self.managers[0]._actor.viewer.driver._shared.transports.devices.pages,
            np.zeros(64, "u1"),
        )
        launch = copier.device.launch

        def launch_and_fail(*args):
            launch(*args)
            raise RuntimeError("too many resources requested for launch")

        def attempt():
            try:
                copier.pack(Span.flat(memory), 0, copier.device.allocate(64))
            except RuntimeError:
                left.append(len(deferred.current_stream().queue))

        left, copier.device.launch = [], launch_and_fail
        (thread := threading.Thread(target=attempt)).start()
        thread.join()
        del copier.device.launch
        return left[0]

    def _event(self, how):
        return deferred.engine_stream.record_event() if how == "ready" else None

    def _listed(self, pages, how):
        """With "list", a tensor on the GPU that a queued kernel has yet to compute."""
        if how != "list":
            return pages
        tensor = deferred.Tensor(np.zeros(len(pages), np.int32), deferred.Device("cuda", 0))
        deferred.engine_stream.add(lambda: np.copyto(tensor.array, pages))
        return tensor


def _variable(name):
    return ctypes.c_int.in_dll(gpu.driver, f"test_{name}")
