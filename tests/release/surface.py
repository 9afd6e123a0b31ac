"""The list of what is public, and what counts as a break of it.

A fact is one line: `subject`, or `subject: trait; trait`. Each listed subject must still exist with
all its listed traits, except that what was `required` may become optional. Anything may be added,
unless it is `required` and belongs to something listed: a parameter, a flag or an abstract method.

`python -m tests.release.surface` adds today's facts to the list, and never removes one. Given a
commit, it adds that commit's.
"""

import re
import subprocess
import sys

from tests.release import trees

LIST = trees.HERE / "surface.txt"


def listed():
    return set(LIST.read_text().splitlines())


def facts_of(tree, nats_url):
    done = subprocess.run(**trees.python_in(tree, "read_surface.py", nats_url), capture_output=True)
    assert done.returncode == 0, f"could not read the surface of {tree}:\n{done.stderr}"
    return set(done.stdout.splitlines())


def breaks(before, after):
    """A sentence for each way in which `after` fails someone who relies on `before`."""
    old, new = _traits_by_subject(before), _traits_by_subject(after)
    found = []
    for subject, traits in old.items():
        if subject not in new:
            found.append(f"{subject} is gone")
        elif lost := traits - new[subject] - {"required"}:
            now = "; ".join(sorted(new[subject])) or "nothing"
            found.append(f"{subject} had [{'; '.join(sorted(lost))}], and now has [{now}]")
    for subject, traits in new.items():
        if "required" in traits - old.get(subject, set()) and _owner(subject) in old:
            found.append(f"{subject} is newly required")
    return sorted(found)


def extended(before, after):
    """The list's text with the new facts. A break is refused, since listing it would excuse it."""
    if found := breaks(before, after):
        raise SystemExit("\n".join(["The list is unchanged, because of these breaks:", *found]))
    return "".join(f"{fact}\n" for fact in sorted(before | after))


def _traits_by_subject(facts):
    found = {}
    for fact in facts:
        subject, _, traits = fact.partition(": ")
        found.setdefault(subject, set()).update(filter(None, traits.split("; ")))
    return found


def _owner(subject):
    """`f` of the parameter or flag `f(x)`, and `C` of the member `C.m`."""
    return re.sub(r"(\(.*\)|\.\w+)$", "", subject)


def main(commit=None):
    from kvbus.tools.local import nats_binary
    from kvbus.tools.local.nats_server import NatsServer

    with NatsServer(nats_binary.find(print)) as server:
        facts = facts_of(trees.released(commit) if commit else trees.TODAY, server.url)
    before = listed()
    LIST.write_text(extended(before, facts))
    print(f"added {len(facts - before)} facts to {LIST.name}")


if __name__ == "__main__":
    main(*sys.argv[1:])
