"""recpod turns a log of what users did into a served recommender.

    import recpod

    metrics = recpod.train("events.csv", "runs/first", settings={"model.width": 128})
    model = recpod.load("runs/first")
    model.recommend(["sku-1", "sku-7"], k=5).to_pandas()

Each command is a thin layer over one call. The Python reference lists the whole public API, and all
other modules, attributes and methods are internal. A program that keeps to the reference (calls,
commands, settings and routes) works in every later release.

A mistake raises `RecpodError`. Its message names Python arguments where the command's message names
flags. Progress goes to standard error, or through the `recpod` logger if you give that logger a
handler or a level.

Importing the package loads no heavy library, and the library does not tune your process. The
`recpod` command does: it tells glibc to keep freed memory, because faulting it in again slows every
step. `recpod serve` also freezes the garbage collector's old objects and shortens the GIL's switch
interval, so use the command for real traffic. To get the glibc settings in your own program, start
Python with this environment variable:

    GLIBC_TUNABLES=glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=17179869184:glibc.malloc.arena_max=1
"""

# `serve` names both a function and a subpackage. Python binds a subpackage to its parent only
# on first import, so loading it first leaves the function in place for good.
import recpod.serve  # noqa: F401
from recpod.api import (
    compare,
    doctor,
    evaluate,
    export,
    export_histories,
    import_histories,
    inspect,
    join,
    load,
    plan,
    predict,
    prepare,
    prune,
    rank,
    recommend,
    serve,
    similar,
    train,
    tune,
    verify,
)
from recpod.errors import RecpodError, TrainingDivergedError, TrainingStoppedError

__version__ = "0.2.0"
__all__ = [
    "RecpodError",
    "TrainingDivergedError",
    "TrainingStoppedError",
    "compare",
    "doctor",
    "evaluate",
    "export",
    "export_histories",
    "import_histories",
    "inspect",
    "join",
    "load",
    "plan",
    "predict",
    "prepare",
    "prune",
    "rank",
    "recommend",
    "serve",
    "similar",
    "train",
    "tune",
    "verify",
]
