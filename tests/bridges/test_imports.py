import graphlib
import re
from pathlib import Path

from numpyro_sb import bridges


def test_modules_of_bridges_have_no_import_cycle():
    """Imports inside functions count too."""
    root = Path(bridges.__file__).parent
    graph = {}
    for path in root.rglob("[!_]*.py"):
        imports = re.findall(
            r"from numpyro_sb\.bridges\.(\S+) import (\w*)", path.read_text("utf-8")
        )
        name = ".".join(path.relative_to(root).with_suffix("").parts)
        graph[name] = [
            f"learned.{item}" if module == "learned" else module for module, item in imports
        ]
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("learned.saving") < order.index("learned.base")
