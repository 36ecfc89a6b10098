"""The docs' snippets and the docstrings' examples run, and give the results that they show."""

import doctest
import inspect
import re
from pathlib import Path

import numpy as np
import pytest
from checks import assert_mean
from scipy.special import expit

import numpyro_sb as sb

ROOT = Path(__file__).parents[1]
# These continue from the first; the others are self-contained.
SAMPLING = [
    "docs/getting-started.md",
    "docs/coming-from-nuts.md",
    "docs/modes-and-evidence.md",
    "docs/diagnostics.md",
    "docs/soft-constraints.md",
    "docs/devices.md",
    "docs/architecture.md",
    "README.md",
]
PAGES = sorted({f"docs/{path.name}" for path in ROOT.glob("docs/*.md")} - set(SAMPLING))
MODULES = sb, sb.bridges, sb.plots, sb.processes
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in MODULES
    for name in module.__all__
    if not inspect.ismodule(getattr(module, name))
}


def list_snippets(page):
    text = (ROOT / page).read_text(encoding="utf-8")
    return re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def run_page(page, names):
    for snippet in list_snippets(page):
        exec(compile(snippet, page, "exec"), names)


def run_examples(documented, names):
    test = doctest.DocTestParser().get_doctest(documented.__doc__, names, "example", None, None)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    failed, attempted = runner.run(test, clear_globs=False)
    assert attempted
    assert not failed
    return test.globs


@pytest.fixture(autouse=True)
def _use_default_precision_and_temporary_directory(float32, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_pages_on_sampling():
    names = {}
    for page in SAMPLING:
        run_page(page, names)
        if page == SAMPLING[0]:
            # The likelihood is even in the root, so the prior's ratio decides its sign.
            root = np.asarray(names["mcmc"].get_samples()["root"])
            fraction = expit(2 * 0.3 * np.abs(root)).mean()
            assert round(fraction, 1) == 0.7
            assert_mean(root > 0, fraction)
            assert sb.diagnose(names["mcmc"]).ok


@pytest.mark.parametrize("page", [page for page in PAGES if list_snippets(page)])
def test_a_self_contained_page(page):
    run_page(page, {})


@pytest.mark.parametrize("name", [name for name in PUBLIC if ".plots." not in name])
def test_a_public_name_has_a_passing_example(name):
    run_examples(PUBLIC[name], {})


def test_the_examples_of_plots():
    names = run_examples(sb.plots, {})
    for name in sb.plots.__all__:
        run_examples(getattr(sb.plots, name), names)
