"""Nothing that was released is removed or changed. surface.py says how to add to the list.

The guard is tested on edited copies of the first release, whose text never changes.
"""

import re
import shutil

import pytest

from tests.release import surface, trees

pytestmark = pytest.mark.xdist_group("release-surface")  # so that each tree is read once

# The text to find, what replaces it, and how the message must begin.
BREAKS = {
    "an export": ('    "AuxSlots",\n', "", "python kvbus.AuxSlots is gone"),
    "an inherited method": (
        "def add_alias(",
        "def add_name(",
        "python kvbus.fake.KVManager.add_alias is gone",
    ),
    "an attribute": ("self.message", "self.text", "python kvbus.TransferError.message is gone"),
    "a field": ("fencing_rooms", "fenced_rooms", "python kvbus.Health.fencing_rooms is gone"),
    "a setter": (
        "    @weights_version.setter\n    def weights_version(",
        "    def _set_version(",
        "python kvbus.KVManager.weights_version had [settable]",
    ),
    "a base": (
        "(KVBusError, ValueError)",
        "(KVBusError)",
        "python kvbus.UsageError had [is a ValueError]",
    ),
    "an enum value": ("Success = 4", "Success = 5", "python kvbus.KVPoll.Success had [value 4]"),
    "an error code": (
        '"peer_lost"\n    CLOSED',
        '"lost"\n    CLOSED',
        "python kvbus.ErrorCode.PEER_LOST had [value 'peer_lost']",
    ),
    "a parameter's name": (
        "def allocate(self, count:",
        "def allocate(self, number:",
        "python kvbus.PageAllocator.allocate(count) is gone",
    ),
    "a new required parameter": (
        "def free(self, pages: Any",
        "def free(self, pages: Any, owner",
        "python kvbus.PageAllocator.free(owner) is newly required",
    ),
    "the order of parameters": (
        "(num_tokens: int, page_size: int)",
        "(page_size: int, num_tokens: int)",
        "python kvbus.page_count(num_tokens) had [position 0]",
    ),
    "a parameter's kind": (
        "def page_indices(token_indices: Any,",
        "def page_indices(token_indices: Any, *,",
        "python kvbus.page_indices(page_size) had [position 1]",
    ),
    "a default": (
        "        priority: int = 0,",
        "        priority: int = 1,",
        "python kvbus.KVManager.sender(priority) had [default 0]",
    ),
    "a new abstract method": (
        "@abstractmethod\n    def serve(",
        "@abstractmethod\n    def pause(self): ...\n    @abstractmethod\n    def serve(",
        "python kvbus.transport.Inlet.pause is newly required",
    ),
    "an adapter's class": (
        "class KVBusConnector(",
        "class Connector(",
        "adapter kvbus.integrations.vllm.KVBusConnector is gone",
    ),
    "an entry point": (
        "sglang:register",
        "sglang:install",
        "entry point sglang.srt.plugins kvbus had",
    ),
    "a command": ("app.command()(look.why)\n", "", "command kvbus why is gone"),
    "a flag": ('Option("--watch"', 'Option("--follow"', "command kvbus ps(--watch) is gone"),
    "a new required flag": (
        "def plan(\n    prefill:",
        "def plan(site: Annotated[str, typer.Option()], prefill:",
        "command kvbus plan(--site) is newly required",
    ),
    "a manager's option": (
        "aux_over_shm",
        "share_aux",
        "option manager aux_over_shm is gone",
    ),
    "a service's default": (
        "_http_port(9400)",
        "_http_port(9401)",
        "option metrics http_port had [default 9400]",
    ),
    "a route": ('add_get("/v1/models"', 'add_get("/models"', "route gateway GET /v1/models is"),
    "a metric's name": ('_gauge("peers"', '_gauge("links"', "metric rank kvbus_peers is gone"),
    "a metric's type": (
        'Gauge("kvbus_metrics_bus_up", meaning, registry=self.registry)',
        'Gauge("unused", ""); __import__("prometheus_client").Summary('
        '"kvbus_metrics_bus_up", meaning, registry=self.registry)',
        "metric metrics kvbus_metrics_bus_up had [gauge]",
    ),
    "a label": (
        '["status"], registry',
        '["code"], registry',
        "metric gateway kvbus_gateway_requests_total had [labels (status)]",
    ),
    "a bucket": ("(1e-4, 3e-4,", "(1e-4, 5e-4,", "metric rank kvbus_wire_seconds had [buckets"),
    "a logger": ('getLogger("kvbus.rooms")', 'getLogger("kvbus.room")', "logger kvbus.rooms is"),
}

# The text to find, what replaces it, and a fact that must then appear.
ADDITIONS = [
    (
        "def free(self, pages: Any",
        "def free(self, pages: Any, owner=None",
        "python kvbus.PageAllocator.free(owner): position 1; keyword; default None",
    ),
    (
        "(num_tokens: int, page_size: int)",
        "(num_tokens: int, page_size: int = 16)",
        "python kvbus.page_count(page_size): position 1; keyword; default 16",
    ),
    (
        "    def add_alias(",
        "    def rename(self, to): ...\n    def add_alias(",
        "python kvbus.KVManager.rename(to): position 0; keyword; required",
    ),
    (
        "    series_expiry: float =",
        '    top: int = option(9, parse.count(1), "")\n    series_expiry: float =',
        "option metrics top: default 9",
    ),
    ("UP = _gauge(", '_gauge("new", "")\nUP = _gauge(', "metric rank kvbus_new: gauge; labels ("),
]


def copy_of_release(folder):
    release = trees.released(trees.RELEASED[0])
    shutil.copytree(release / "kvbus", folder / "kvbus")
    shutil.copy(release / "pyproject.toml", folder)
    return folder


def edit(tree, replacements):
    texts = {path: path.read_text() for path in (*tree.rglob("*.py"), tree / "pyproject.toml")}
    for old, new in replacements:
        paths = [path for path, text in texts.items() if old in text]
        assert paths, f"the release has no {old!r}"
        for path in paths:
            texts[path] = texts[path].replace(old, new)
            path.write_text(texts[path])


@pytest.fixture(scope="module")
def released_facts(nats):
    return {commit: surface.facts_of(trees.released(commit), nats.url) for commit in trees.RELEASED}


@pytest.fixture(scope="module")
def first_facts(released_facts):
    return released_facts[trees.RELEASED[0]]


@pytest.fixture(scope="module")
def broken_facts(nats, tmp_path_factory):
    tree = copy_of_release(tmp_path_factory.mktemp("broken"))
    edit(tree, [(old, new) for old, new, _ in BREAKS.values()])
    (tree / "kvbus/integrations/sglang/pools.py").unlink()
    return surface.facts_of(tree, nats.url)


def test_todays_code_keeps_all_that_is_listed(nats):
    found = surface.breaks(surface.listed(), surface.facts_of(trees.TODAY, nats.url))
    assert not found, "\n".join(["This breaks the public surface:", *found])


def test_the_list_is_sorted_and_has_every_fact_of_every_release(released_facts):
    assert surface.LIST.read_text().splitlines() == sorted(surface.listed())
    for commit, facts in released_facts.items():
        missing = sorted(facts - surface.listed())
        assert not missing, f"run `python -m tests.release.surface {commit}` to add {missing}"


@pytest.mark.parametrize("kind", BREAKS)
def test_a_break_is_named(first_facts, broken_facts, kind):
    found = surface.breaks(first_facts, broken_facts)
    assert any(message.startswith(BREAKS[kind][2]) for message in found), found


def test_an_adapters_missing_module_is_named(first_facts, broken_facts):
    found = surface.breaks(first_facts, broken_facts)
    assert "adapter kvbus.integrations.sglang.pools is gone" in found


def test_the_list_cannot_be_extended_over_a_break(first_facts, broken_facts):
    with pytest.raises(SystemExit, match=re.escape("free(owner) is newly required")):
        surface.extended(first_facts, broken_facts)


@pytest.mark.long
def test_additions_and_moved_internals_break_nothing(first_facts, nats, tmp_path):
    tree = copy_of_release(tmp_path)
    edit(tree, [(old, new) for old, new, _ in ADDITIONS])
    for package in ("services", "apps", "cli", "observability"):
        (tree / "kvbus" / package).rename(tree / "kvbus" / f"moved_{package}")
        edit(tree, [(f"kvbus.{package}", f"kvbus.moved_{package}")])
    edit(tree, [(name, f"Renamed{name}") for name in ("BaseManager", "Settings")])
    facts = surface.facts_of(tree, nats.url)

    assert surface.breaks(first_facts, facts) == []
    for _, _, added in ADDITIONS:
        assert any(fact.startswith(added) for fact in facts - first_facts), added
    longer = set(surface.extended(first_facts, facts).splitlines())
    assert longer == first_facts | facts
    assert surface.breaks(longer, facts) == []
    assert "python kvbus.KVManager.rename is gone" in surface.breaks(longer, first_facts)
