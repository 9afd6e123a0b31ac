"""SGLang's metadata buffers, which are kvbus's aux: a few rows about a request's first token."""

from __future__ import annotations

from typing import Any

from kvbus import Buffer

# SGLang pads the row that holds a room's id to 8 numbers, and uses only the first.
_PORT_COLUMN = -1


class FirstTokenRows:
    """One rank's metadata buffers. Each has a row for each slot."""

    def __init__(self, metadata: Any) -> None:
        self._metadata = metadata
        self._hidden_states = metadata.output_hidden_states
        self._rooms = metadata.bootstrap_room.numpy()

    def buffers(self) -> list[Buffer]:
        """The hidden state is optional: it has its true width only on a server with a draft."""
        hidden = self._hidden_states.data_ptr()
        return [
            Buffer.from_address(at, (size // row, row), "uint8", "aux", 0, optional=at == hidden)
            for at, size, row in zip(*self._metadata.get_buf_infos(), strict=True)
        ]

    def clear_hidden_state(self, slot: int) -> None:
        """If prefill sends none, decode's draft starts from zeros and not from another request's.

        The target model checks each drafted token, so that costs one step's guess at most.
        """
        self._hidden_states[slot].zero_()

    def write_port(self, http_port: int) -> None:
        """On prefill: tell each room's decode where to ask for a recompute."""
        self._rooms[:, _PORT_COLUMN] = http_port

    def read_port(self, slot: int) -> int:
        return int(self._rooms[slot, _PORT_COLUMN])
