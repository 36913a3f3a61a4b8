"""The map of the code stays whole, and each class name has one meaning."""

import re
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCES = [path for path in (ROOT / "lvmodels").rglob("*.py") if path.stem != "__init__"]


def test_the_map_names_every_source_file():
    quoted = re.findall(r"`([^`]+)`", (ROOT / "docs" / "contributing.md").read_text("utf-8"))
    assert {path.stem for path in SOURCES} - set(quoted) == set()


def test_no_two_classes_share_a_name():
    code = "".join(path.read_text("utf-8") for path in SOURCES)
    counts = Counter(re.findall(r"^class (\w+)", code, flags=re.M))
    assert [name for name, count in counts.items() if count > 1] == []
