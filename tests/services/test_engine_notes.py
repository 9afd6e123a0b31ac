"""How the gateway reads a vLLM decode's notes, wherever the network cuts its stream."""

import itertools
import json

import msgspec
import pytest

from kvbus.services.gateway.calls import Call
from kvbus.services.gateway.engines.vllm_notes import NOTE, Progress, Reader
from kvbus.services.gateway.members import Member, ServerRefusal
from kvbus.services.gateway.routes import CHAT, DONE

DECODE = Member("decode", "d0", "http://127.0.0.1:1")


def event(text, created=1):
    return b"data: %s\n\n" % msgspec.json.encode({"created": created, "text": text})


def note(facts):
    return NOTE + json.dumps(facts).encode() + b"\n\n"


def reader(progress, stream=True):
    return Reader(DECODE, Call(CHAT, {}, {}, "toy", stream), progress)


def shown(progress):
    return json.loads(msgspec.json.encode(progress.wish(None)))["kvbus"]["shown"]


LOOKALIKE = NOTE.decode() + '[9]\n\n"created":5'
STREAM = [
    *(note({"cached": 32}), event("role"), event("a"), note([1])),
    *(note([2]), event(LOOKALIKE), note([3, 4]), event("end"), DONE),
]
# After each part of the stream: the events that the client has, and the tokens that they are of.
STATES = [(0, []), (0, []), (0, []), (2, [[1]]), (2, [[1], [2]]), (2, [[1], [2]])]
STATES += [(count, [[1], [2], [3, 4]]) for count in (3, 3, 5)]


def test_the_client_has_exactly_the_events_of_the_noted_tokens():
    events = [part for part in STREAM if not part.startswith(NOTE)]
    for cut, end in itertools.combinations(range(1, len(STREAM) + 1), 2):
        read = reader(progress := Progress()).read
        got = read(b"".join(STREAM[:cut])) + read(b"".join(STREAM[cut:end]))
        count, tokens = STATES[end - 1]
        assert (got, shown(progress), progress.cached) == (b"".join(events[:count]), tokens, 32)


def test_a_later_decodes_events_have_the_first_ones_date():
    reader(progress := Progress()).read(b"".join(STREAM[:4]))
    later = note({"cached": 32}) + event(LOOKALIKE, created=2) + note([2])
    assert reader(progress).read(later) == event(LOOKALIKE, created=1)


def test_a_stream_with_no_notes_and_a_keep_alive_pass_at_once():
    assert reader(Progress()).read(event("a")) == event("a")
    assert reader(Progress()).read(note({"cached": 0}) + b": keep-alive\n\n") == b": keep-alive\n\n"


def test_a_whole_answer_that_stayed_loses_its_wrapping():
    whole = reader(Progress(), stream=False)
    assert whole.read(note({"cached": 0, "unshown": [5], "ticket": {"remote_room": "1"}})) == b""
    assert (whole.facts.unshown, whole.facts.ticket) == ([5], {"remote_room": "1"})
    assert json.loads(whole.read(event("all of it")))["text"] == "all of it"


def test_a_note_that_cannot_be_read_is_the_decodes_error():
    with pytest.raises(ServerRefusal, match="decode 'd0': its answer can't be read"):
        reader(Progress()).read(note({"cached": "many"}))
