"""The README's example prints what the README shows, and its links lead somewhere."""

import re

import pytest
from render import DOCS, readme_block

NUMBER = re.compile(r"-?\d+\.\d+")
LINKS = set(re.findall(r"\]\(([^)#:]+)[)#]", (DOCS.parent / "README.md").read_text("utf-8")))


def words(line):
    return NUMBER.sub("#", line).split()


def numbers(line):
    return [float(number) for number in NUMBER.findall(line)]


def test_example_prints_what_is_shown(capsys):
    exec(readme_block("python"), {})
    printed = iter(capsys.readouterr().out.splitlines())
    for shown in readme_block("text").splitlines():
        if shown != "...":
            match = next((line for line in printed if words(line) == words(shown)), None)
            assert match is not None, f"The example no longer prints: {shown}"
            # The last digit may round the other way on another platform.
            assert numbers(match) == pytest.approx(numbers(shown), abs=1.5e-3)


def test_links_exist():
    assert [link for link in LINKS if not (DOCS.parent / link).exists()] == []


def test_every_page_is_listed():
    pages = {f"docs/{page.name}" for page in DOCS.glob("*.md")}
    assert pages - LINKS == {"docs/index.md"}
