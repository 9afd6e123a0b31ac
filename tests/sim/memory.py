"""A pool as a dict, which knows who owns each page."""

from kvbus.layout.spec import AUX, KV
from tests.sim.world import Violation

GARBAGE = "garbage"


class Memory:
    def __init__(self, spec):
        self.spec = spec
        self.cells = {}  # (buffer, page, row, local head) -> value
        self.owners = {}  # (index, page) -> part
        self._free = {index: list(range(count)) for index, count in spec.capacity().items()}

    def allocate(self, index, count, owner):
        """Freed pages go out first, so that a late write is likely to hit someone."""
        pages = [self._free[index].pop() for _ in range(count)]
        self.owners.update({(index, page): owner for page in pages})
        return pages

    def free(self, index, pages):
        for page in pages:
            del self.owners[index, page]
        self._free[index] += pages

    def contents(self, request, lists, tokens):
        """Each cell of these tokens and of aux, with the value that belongs there."""
        size = self.spec.page_size
        for number, buffer in enumerate(self.spec.buffers):
            if buffer.index == AUX:
                yield (number, lists[AUX][0], 0, 0), (request, AUX)
                continue
            for token in tokens:
                for local, head in enumerate(buffer.head_range):
                    cell = number, lists[KV][token // size], token % size, local
                    yield cell, (request, buffer.layer, head, token)

    def write(self, cells, values, part):
        for cell, value in zip(cells, values, strict=True):
            owner = self.owners.get((self.spec.buffers[cell[0]].index, cell[1]))
            if owner is not part:
                raise Violation(f"promise 2: a write for {part} landed in a page of {owner}")
            if cell not in part.expected:
                raise Violation(f"promise 1: a write for {part} landed outside its tokens")
            self.cells[cell] = value


def cells_of(sections, move, lists, *, source):
    section = sections.all[move.section]
    size = section.source_rows if source else section.target_rows
    first = move.source_row if source else move.target_row
    pages = lists[section.index].tolist()
    return [
        (route.source if source else route.target, pages[row // size], row % size, head + offset)
        for route in section.routes[move.first_route : move.end_route]
        for head in [route.source_head if source else route.target_head]
        for row in range(first, first + move.rows)
        for offset in range(route.heads)
    ]
