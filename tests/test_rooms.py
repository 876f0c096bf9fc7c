"""Each folder imports only from those below it, and no modules import each other."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import fusedformer

PACKAGE = Path(fusedformer.__file__).parent
# From the top down. The modules directly in the package, which hold the public names, are "".
ROOMS = [
    ("__main__", "cli", "commands", "allocator"),
    ("benchmarks",),
    ("transformer",),
    ("", "huggingface", "flash_attn"),
    ("integrations",),
    ("testing",),
    ("kernels.functional",),
    ("kernels.ops",),
    ("kernels.backends",),
]
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts)
    .removesuffix("__init__")
    .strip("."): path
    for folder in (PACKAGE, PACKAGE / "benchmarks", PACKAGE / "kernels", PACKAGE / "transformer")
    for path in folder.rglob("*.py")
}


def imports(module):
    names = []
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    own = [name.partition(".")[2] for name in names if name.partition(".")[0] == "fusedformer"]
    return {name if name in MODULES else name.rpartition(".")[0] for name in own}


def depth(module):
    (found,) = (
        index
        for index, room in enumerate(ROOMS)
        if any(module == name or module.startswith(f"{name}.") for name in room)
    )
    return found


def test_no_module_imports_from_a_room_above_its_own():
    upward = [(a, b) for a in MODULES for b in imports(a) if depth(b) < depth(a)]
    assert upward == []


def test_there_is_no_import_cycle():
    order = TopologicalSorter({module: imports(module) for module in MODULES}).static_order()
    assert set(order) == set(MODULES)
