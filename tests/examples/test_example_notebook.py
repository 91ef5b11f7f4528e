"""The notebook, run from top to bottom in a Jupyter kernel."""

import json
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOK = Path(__file__).parents[2] / "examples/lander.ipynb"


def test_the_notebook_is_stored_without_outputs():
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


def printed(cell):
    return "".join(output.text for output in cell.outputs if output.get("name") == "stdout")


@pytest.mark.slow
@pytest.mark.long
def test_the_notebooks_pilot_learns_to_land(tmp_path):
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    *_, landing = (cell for cell in notebook.cells if cell.cell_type == "code")
    results = nbformat.v4.new_code_cell("print([len(report.findings), success_rates])")
    notebook.cells.append(results)
    NotebookClient(notebook, timeout=600, startup_timeout=300).execute(cwd=tmp_path)

    n_findings, success_rates = json.loads(printed(results))
    assert n_findings == 0
    assert success_rates[0] < 0.2
    assert success_rates[-1] > 0.9
    assert "Touchdown" in printed(landing)
