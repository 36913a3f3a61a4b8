"""The examples of the guides run, and give the log-likelihoods shown beside them."""

import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("page, count", [("gllamm.md", 0), ("from_r.md", 11)])
def test_examples(page, count):
    code = "".join(re.findall(r"```python\n(.*?)```", (DOCS / page).read_text("utf-8"), re.S))
    found = []
    code = re.sub(r"^(.*\.llf)  # (\S+)$", r"found.append((\1, \2))", code, flags=re.M)
    exec(code, {"found": found})
    assert len(found) == count
    for llf, shown in found:
        assert llf == pytest.approx(shown, abs=0.01)
