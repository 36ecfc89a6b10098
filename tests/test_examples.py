import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = sorted((Path(__file__).parents[1] / "examples").glob("*.py"))
# `.ci/run` runs the quickstart from the built wheel.
SLOW = "quickstart", "school_districts", "sunspots"


@pytest.mark.parametrize(
    "path",
    [pytest.param(x, id=x.stem, marks=[pytest.mark.slow] * (x.stem in SLOW)) for x in EXAMPLES],
)
def test_example_runs_in_quick_mode(path, tmp_path):
    has_figure = "--output" in path.read_text(encoding="utf-8")
    command = [sys.executable, path, "--quick", *(["--output", tmp_path] if has_figure else [])]
    process = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"MPLBACKEND": "agg"}
    )
    assert process.returncode == 0, process.stderr
    assert list(tmp_path.glob("*.png")) if has_figure else process.stdout.strip()
