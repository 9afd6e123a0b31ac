"""Prints the public surface of the tree in the working folder: `read_surface.py NATS_URL`.

It has a process of its own, because it imports that tree's kvbus and starts its commands.
"""

import sys
from pathlib import Path

import read_commands
import read_exports
import read_sources

import kvbus


def facts(nats_url):
    yield from read_exports.facts()
    yield from read_sources.facts()
    yield from read_commands.facts(nats_url)


if __name__ == "__main__":
    assert Path(kvbus.__file__).parent == Path.cwd() / "kvbus", f"imported {kvbus.__file__}"
    for subject, *traits in list(facts(sys.argv[1])):
        print(f"{subject}: {'; '.join(traits)}" if traits else subject)
