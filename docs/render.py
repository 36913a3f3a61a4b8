"""Run the vignettes and keep them, with their output and figures, as Markdown in docs/vignettes.

    python docs/render.py [NAME ...]

With no name it renders them all, and redraws the README's figure.
"""

import contextlib
import io
import re
import sys
import tempfile
import warnings
from pathlib import Path

import jupytext
import matplotlib.pyplot as plt
from PIL import Image

DOCS = Path(__file__).resolve().parent
SOURCES = DOCS.parent / "vignettes"
RENDERED = DOCS / "vignettes"


def cells(source):
    """Whether each cell is code, and its text as the rendered copy shows it."""
    for cell in jupytext.read(source, fmt="py:percent").cells:
        if cell.cell_type == "code":
            yield True, cell.source.strip()
        else:
            text = cell.source.strip().replace("](../docs/", "](../")
            yield False, re.sub(r"\]\((\w+)\.py\)", r"](\1.md)", text)


def save(figure, path):
    """Write a small PNG: a plot loses nothing visible with 256 colours."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=90, bbox_inches="tight")
    plt.close(figure)
    Image.open(buffer).convert("RGB").quantize().save(path, optimize=True)


def render(name):
    source = SOURCES / f"{name}.py"
    for stale in RENDERED.glob(f"{name}-*.png"):
        stale.unlink()
    blocks = [f"<!-- Made from vignettes/{name}.py by `python docs/render.py`. -->"]
    namespace, figures = {"__name__": "__main__"}, 0
    for is_code, text in cells(source):
        if not is_code:
            blocks.append(text)
            continue
        blocks.append(f"```python\n{text}\n```")
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(text, source, "exec"), namespace)
        if output := re.sub(r" +$", "", printed.getvalue(), flags=re.MULTILINE).strip("\n"):
            blocks.append(f"```text\n{output}\n```")
        for number in plt.get_fignums():
            figures += 1
            save(plt.figure(number), RENDERED / f"{name}-{figures}.png")
            blocks.append(f"![Figure {figures}, drawn by the code above]({name}-{figures}.png)")
    (RENDERED / f"{name}.md").write_text("\n\n".join(blocks) + "\n", encoding="utf-8")


def readme_block(language):
    """The README's first block of code in a language."""
    readme = (DOCS.parent / "README.md").read_text(encoding="utf-8")
    return re.search(f"^```{language}\n(.*?)^```$", readme, re.MULTILINE | re.DOTALL)[1]


def main(names):
    plt.switch_backend("agg")
    warnings.simplefilter("error")
    # Vignettes may write files, as a user's analysis would.
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for name in names or sorted(path.stem for path in SOURCES.glob("*.py")):
            print(name)
            render(name)
        if not names:
            with contextlib.redirect_stdout(io.StringIO()):
                exec(readme_block("python"), {})
            save(plt.gcf(), DOCS / "figures" / "readme.png")


if __name__ == "__main__":
    main(sys.argv[1:])
