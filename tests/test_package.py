import ast
import subprocess
import sys
from pathlib import Path

import numpyro_sb

ROOT = Path(numpyro_sb.__file__).parent
CONSTRAINT_ADAPTER = ROOT / "bridges" / "learned" / "constraints.py"
ALLOWED = {
    "numerics": {"numerics"},
    "processes": {"numerics", "processes"},
    "bridges": {"numerics", "processes", "bridges"},
    "external": {"numerics", "external"},
    "mcmc": {"numerics", "external", "processes", "mcmc"},
    "adaptation": {"numerics", "external", "mcmc", "adaptation"},
    "infer": {"numerics", "external", "processes", "mcmc", "adaptation", "infer"},
    "workflow": {"numerics", "mcmc", "adaptation", "infer", "workflow"},
}


def list_imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, path
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_imports_run_one_way():
    for layer, allowed in ALLOWED.items():
        for path in (ROOT / layer).rglob("*.py"):
            names = list(list_imports(path))
            assert {name[1] for name in names if name[0] == "numpyro_sb"} <= allowed, path
            may_import_numpyro = "infer" in allowed or path == CONSTRAINT_ADAPTER
            assert may_import_numpyro or all(name[0] != "numpyro" for name in names), path


def test_importing_loads_no_heavy_library_and_changes_no_setting():
    script = """
import sys, jax, numpyro
before = dict(jax.config.values)
import numpyro_sb
assert not {"arviz", "blackjax", "matplotlib", "pandas", "xarray", "scipy.stats"} & set(sys.modules)
assert not {"diffrax", "equinox", "optax"} & set(sys.modules)
assert before.items() <= jax.config.values.items()
numpyro.enable_x64()
run = numpyro_sb.sample(jax.random.key(0), lambda x: -x**2, jax.numpy.float32(0), num_samples=100)
assert run.get_samples().dtype == "float64"
"""
    subprocess.run([sys.executable, "-c", script], check=True)
