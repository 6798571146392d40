import re

import nbformat
import pytest
from refresh import NOTEBOOKS, executed

# Every notebook runs with fewer steps here, and these with fewest. `make notebooks` runs them whole.
MANY_FITS = ("2-", "4-", "6-")
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def shows_a_table(notebook):
    return any(
        "text/html" in shown.get("data", {}) for cell in notebook.cells for shown in cell.get("outputs", ())
    )


@each_notebook
def test_a_notebook_keeps_the_outputs_of_one_run_from_the_top(path):
    notebook = nbformat.read(path, as_version=4)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1)) and shows_a_table(notebook), "run make notebooks"


@pytest.mark.slow
@each_notebook
def test_a_notebook_runs_and_shows_its_results(path, tmp_path):
    stage, steps = ("", 5) if path.name.startswith(MANY_FITS) else ("perception_", 60)
    shortened = re.sub(rf'({stage}steps(=|\\": ))\d+', rf"\g<1>{steps}", path.read_text(encoding="utf-8"))
    shortened = re.sub(r"(refit\(train|rank\(train, candidates)(?!.*steps=)", r"\g<0>, steps=5", shortened)
    (path := tmp_path / path.name).write_text(shortened, encoding="utf-8")
    assert shows_a_table(executed(path))
