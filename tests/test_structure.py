"""What keeps the source easy to extend. import-linter, in `make lint`, holds the imports."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import recpod
from recpod.models.registry import MODELS
from recpod.tasks.registry import TASKS

PACKAGE = Path(recpod.__file__).parent
FILES = {file.relative_to(PACKAGE).as_posix(): file for file in PACKAGE.rglob("*.py")}

TASK_WORDS = {*TASKS, *MODELS, "events", "transforms", "seen", "base_rate", "base_rates"}
TASK_WORDS |= {"rank", "logit", "probability", "probabilities", "recommend", "candidates"}
"""The names of tasks and models, and of the keys and columns that only one task has."""
TASK_CLASSES = {spec.model.__name__ for spec in MODELS.values()}
TASK_CLASSES |= {spec.config.__name__ for spec in MODELS.values()}
TASK_CLASSES |= {"EventLog", "LabelledRows", "Recommender", "ActionRanker", "Ranker"}
TASK_CLASSES |= {"Encoder", "ActionEncoder", "RankingModel", "SequenceModel", "FittedModel"}
EXEMPT = {
    "tasks/": "the tasks themselves",
    "models/spec.py": "it says which task each base class is for",
    "io/evidence/assign.py": "it tells whether a file is an event log or labelled rows",
    "io/roles.py": "a log's summary lists its actions among the roles",
    "embedding/plan.py": "there, rows is a way to shard a table",
    "embedding/banks/bank.py": "the same",
    "store/settings.py": "there, rows is a unit of size",
}


def branches_on_a_task(source):
    """The lines that compare with such a word, look one up, or test for such a class."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Compare):
            sides = [node.left, *node.comparators]
            sides += [element for side in sides for element in getattr(side, "elts", [])]
            if any(getattr(side, "value", None) in list(TASK_WORDS) for side in sides):
                yield node.lineno
        elif isinstance(node, ast.MatchValue) and getattr(node.value, "value", "") in TASK_WORDS:
            yield node.lineno
        elif isinstance(node, ast.Call):
            function = getattr(node.func, "id", "")
            names = {getattr(part, "id", None) for part in ast.walk(node)}
            words = {part.value for part in node.args if isinstance(part, ast.Constant)}
            if function in ("isinstance", "issubclass") and names & TASK_CLASSES:
                yield node.lineno
            if function == "hasattr" and words & (TASK_WORDS | {"predict"}):
                yield node.lineno


@pytest.mark.parametrize(
    "source",
    [
        'if manifest["model"] != "popularity": pass',
        'rows = "transforms" in manifest',
        'wide = name in ("dlrm", "dcnv2")',
        "isinstance(model, Ranker | Recommender)",
        'hasattr(model, "predict")',
        'match task.name:\n    case "rows": pass',
    ],
)
def test_a_branch_on_a_task_is_recognized(source):
    assert list(branches_on_a_task(source))


def test_nothing_outside_the_tasks_branches_on_a_task_or_a_model():
    branches = [
        f"{name}:{line}"
        for name, file in FILES.items()
        if not name.startswith(tuple(EXEMPT))
        for line in branches_on_a_task(file.read_text())
    ]
    assert branches == []


def test_no_name_stands_for_anything():
    vague = [
        f"{name}:{node.lineno}"
        for name, file in FILES.items()
        for node in ast.walk(ast.parse(file.read_text()))
        if getattr(node, "id", getattr(node, "arg", None)) in ("own", "at", "found")
        and not isinstance(node, ast.keyword)
    ]
    assert vague == []


def test_no_folder_is_a_flat_heap():
    folders = [file.parent for name, file in FILES.items() if not name.endswith("__init__.py")]
    assert {folder.name for folder in folders if folders.count(folder) > 12} == set()


def test_no_modules_import_each_other():
    """Imports inside functions and for type checking count too."""
    grimp = pytest.importorskip("grimp")
    graph = grimp.build_graph("recpod", cache_dir=None)
    circles = [
        (module, imported)
        for module in graph.modules
        for imported in graph.find_modules_directly_imported_by(module)
        if graph.chain_exists(imported, module)
    ]
    assert circles == []


def test_the_server_and_a_plain_export_load_without_jax_or_onnx():
    code = "import sys, recpod.serving.server, recpod.exports.version\n"
    code += "sys.exit('jax' in sys.modules or 'onnx' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=600).returncode == 0
