"""Every vignette runs without a warning, and its rendered copy is of the present text."""

import runpy

import pytest
from render import RENDERED, SOURCES, cells

each_vignette = pytest.mark.parametrize(
    "source", sorted(SOURCES.glob("*.py")), ids=lambda path: path.stem
)


@each_vignette
def test_vignette_runs(source, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(source), run_name="__main__")
    assert capsys.readouterr().out


@each_vignette
def test_rendered_copy_is_current(source):
    rendered = (RENDERED / f"{source.stem}.md").read_text(encoding="utf-8")
    changed = [text for _, text in cells(source) if text not in rendered]
    assert not changed, f"Run: python docs/render.py {source.stem}"


def test_influenza_prints_the_published_table(capsys):
    runpy.run_path(str(SOURCES / "influenza.py"))
    printed = [line.split() for line in capsys.readouterr().out.splitlines()]
    # Rabe-Hesketh and Skrondal (2001), Table 3: estimate and standard error, logit then probit.
    assert ["gamma1", "-1.95", "0.24", "-1.14", "0.13"] in printed
    assert ["psi", "1.71", "0.60", "0.56", "0.19"] in printed
    assert ["lambda4", "-0.54", "0.32", "-0.49", "0.28"] in printed
