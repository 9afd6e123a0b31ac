import asyncio

import numpy as np
import pytest

import kvbus
from kvbus import FirstToken, KVPoll

LAYOUT = kvbus.KVLayout.mla(layers=1, latent_dim=4, dtype="float32", page_size=4)


def pool(aux_bytes=256):
    return kvbus.KVPool.allocate(LAYOUT, pages=8, aux_slots=2, aux_bytes=aux_bytes)


def test_pages_are_handed_out_once_and_come_back():
    allocator = kvbus.PageAllocator(5)
    first, second = allocator.allocate(3), allocator.allocate(2)
    assert sorted([*first, *second]) == [0, 1, 2, 3, 4]
    assert (allocator.allocate(1), len(allocator.allocate(0))) == (None, 0)
    allocator.free(first)
    for pages, words in (([second[0], first[0]], "not allocated"), ([5], "out of range")):
        with pytest.raises(kvbus.UsageError, match=words):
            allocator.free(pages)
    assert allocator.available == 3
    assert sorted(allocator.allocate(3)) == sorted(first)


def test_token_slots_become_pages():
    assert kvbus.page_indices([8, 9, 10, 11, 0, 1], 4).tolist() == [2, 0]
    assert kvbus.page_indices([], 4).tolist() == []
    assert [kvbus.page_count(tokens, 4) for tokens in (0, 1, 4, 5)] == [0, 1, 1, 2]
    with pytest.raises(kvbus.UsageError, match="token 2 is in slot 11"):
        kvbus.page_indices([8, 9, 11, 10], 4)


def test_a_full_first_token_crosses_and_its_room_is_checked(fleet):
    size = FirstToken.nbytes(top_logprobs=128, speculative_topk=3, hidden_bytes=2 * 4096)
    prefill, decode = (
        fleet.manager("prefill", "p0", pool(size)),
        fleet.manager("decode", "d0", pool(size)),
    )
    here, there, room = kvbus.AuxSlots(prefill.pool), kvbus.AuxSlots(decode.pool), (1 << 64) - 1
    fields = {
        "room": room,
        "output_id": 151_000,
        "cached_tokens": 3,
        "logprob": -0.1,
        "top_logprobs": [(token, -token / 7) for token in range(128)],
        "speculative_topk": [(5, 0.5), (6, 0.25), (7, 0.125)],
        "hidden_dtype": "bfloat16",
    }
    hidden = np.arange(4096, dtype=np.uint16)
    source, target = here.allocate(), there.allocate()
    here.write(source, FirstToken(**fields, hidden_state=hidden))
    sender, receiver = prefill.sender(room), decode.receiver("p0", room)
    sender.init(0, source)
    sender.send([])
    receiver.init([], 0, target)
    assert receiver.wait(60) is KVPoll.Success

    token = there.read(target, room)
    assert {name: getattr(token, name) for name in fields} == fields
    assert np.array_equal(token.hidden_state, hidden)
    with pytest.raises(kvbus.TransferError, match=f"of room {room}, not of 5"):
        there.read(target, 5)


def test_slots_run_out_and_come_back_empty():
    slots = kvbus.AuxSlots(pool())
    first, _ = slots.allocate(), slots.allocate()
    slots.write(first, FirstToken(room=1, output_id=2))
    assert (slots.allocate(), slots.read(first, 1).logprob) == (None, None)
    slots.free(first)
    with pytest.raises(kvbus.UsageError, match="not allocated"):
        slots.free(first)
    with pytest.raises(kvbus.TransferError, match="holds no first token"):
        slots.read(slots.allocate(), 1)


@pytest.mark.parametrize(("count", "words"), [(20, "aux slots have 256"), (129, "limit of 128")])
def test_a_first_token_that_does_not_fit_is_refused(count, words):
    token = FirstToken(room=1, output_id=2, top_logprobs=[(1, 0.0)] * count)
    with pytest.raises(kvbus.UsageError, match=words):
        kvbus.AuxSlots(pool()).write(0, token)


def polls(handle, count):
    return [handle.poll().name for _ in range(count)]


def test_the_fake_goes_through_the_real_states_with_no_bus():
    options = {"nats": "nats://127.0.0.1:1"}
    sender = kvbus.fake.KVManager("prefill", "p0", pool(), **options).sender(1)
    receiver = kvbus.fake.KVManager("decode", "d0", pool(), **options).receiver("p0", 1)
    sender.init(8)
    for handle in (sender, receiver):
        assert polls(handle, 3) == ["Bootstrapping", "WaitingForInput", "WaitingForInput"]
    sender.send([0])
    assert polls(sender, 3) == ["Transferring"] * 3
    sender.send([1])
    receiver.init([0, 1], 8)
    assert polls(sender, 2) == ["Success"] * 2
    assert polls(receiver, 3) == ["Transferring", "Success", "Success"]
    assert (receiver.stats.transport, receiver.stats.bytes) == ("fake", 0)


def test_the_fake_checks_aborts_waits_and_closes_like_the_real_one():
    with kvbus.fake.KVManager("decode", "d0", pool()) as manager:
        waited, awaited, aborted, listed, left = (manager.receiver("p0", n) for n in range(5))
        with pytest.raises(kvbus.UsageError, match="page 8 is out of range"):
            waited.init([8])
        for receiver in (waited, awaited, aborted, listed):
            receiver.init([0])
        assert polls(aborted, 3)[-1] == "Transferring"
        aborted.abort()
        assert (waited.wait(), aborted.poll()) == (KVPoll.Success, KVPoll.Failed)
        assert asyncio.run(asyncio.wait_for(awaited, 60)) is KVPoll.Success
        assert set(manager.completed()) == {waited, awaited, aborted, listed}
    assert left.error.code == "closed"


def test_the_fake_has_every_public_name_of_the_real_manager():
    def public(kind):
        return {name for name in dir(kind) if not name.startswith("_")}

    assert public(kvbus.fake.KVManager) == public(kvbus.KVManager)
