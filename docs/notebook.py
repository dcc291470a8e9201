"""Write tutorial.ipynb from tutorial.md, which is its source: `./run python docs/notebook.py`."""

import re
from pathlib import Path

import nbformat
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

KERNEL = {"name": "python3", "display_name": "Python 3", "language": "python"}


def notebook_of(markdown: str) -> nbformat.NotebookNode:
    """Return the notebook that has a cell for each Python block of a page, and one for the text between two."""
    pieces = re.split(r"^```python\n(.*?)^```$", markdown, flags=re.DOTALL | re.MULTILINE)
    cells = [
        (new_code_cell if index % 2 else new_markdown_cell)(piece.strip(), id=f"cell-{index}")
        for index, piece in enumerate(pieces)
        if piece.strip()
    ]
    return new_notebook(cells=cells, metadata={"kernelspec": KERNEL, "language_info": {"name": "python"}})


if __name__ == "__main__":
    page = Path(__file__).with_name("tutorial.md")
    nbformat.write(notebook_of(page.read_text(encoding="utf-8")), page.with_suffix(".ipynb"))
