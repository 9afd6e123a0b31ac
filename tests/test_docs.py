import re

import pytest

import kvbus
from tests.docs import DOCS, refreshed

PAGES = [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_matches_the_code_and_its_links_lead_somewhere(page):
    text = page.read_text()
    assert refreshed(text) == text, "run `python -m tests.docs`"
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
        assert anchor in [
            "",
            *(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings),
        ]


def test_every_error_code_is_explained():
    text = (DOCS / "protocol.md").read_text()
    assert [code for code in kvbus.ErrorCode if f"| `{code.value}` |" not in text] == []
