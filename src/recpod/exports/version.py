"""One export from end to end. It loads JAX only to change a model, or to compare two."""

import logging
import shutil
from pathlib import Path

from recpod.bundle import heldout, repository
from recpod.bundle.format import MANIFEST, Bundle
from recpod.errors import RecpodError, import_extra, quote, suggest
from recpod.exports import destination, gate
from recpod.exports.changes import write_delta
from recpod.fs.folder import Folder, open_folder
from recpod.fs.mirror import mirror
from recpod.fs.objects import Url
from recpod.serving.model_config import ModelConfig
from recpod.tasks.registry import predictor_of, task_of
from recpod.tasks.signature import FORCED, Signature, mark_forced, signature_of

log = logging.getLogger(__name__)
BACKENDS = {"recpod": "recpod", "triton": "python", "onnx": "onnxruntime"}
"""Each format's, in `config.pbtxt`."""
_FEWEST_INDEXED_ITEMS, _MANY_ITEMS = 2000, 200_000


def export_version(
    source: Path,
    run: Path,
    to: Path,
    name: str,
    form: str,
    quantize: str | None,
    index: bool,
    delta: bool,
    force: bool,
) -> Path | str:
    """`run` is `source` on this disk. Returns the version's path, or on object storage its URL."""
    path = to / repository.check_name(name)
    model, url = open_folder(path), Url.of(path)
    if form not in BACKENDS:
        raise RecpodError(f"Unknown format {quote(form)}. {suggest(str(form), BACKENDS)}")
    if quantize not in (None, "int8"):
        raise RecpodError(f"--quantize takes int8, not {quote(quantize)}.")
    if form == "onnx" and (quantize or index):
        raise RecpodError("An ONNX export holds no tables, so it takes no --quantize or --index.")
    if delta and (form != "recpod" or quantize or index):
        raise RecpodError("--delta takes no --format, --quantize or --index.")
    candidate = gate.Candidate.of(source, run)
    bundle = candidate.bundle
    if not url and to.resolve().is_relative_to(bundle.path.resolve()):
        raise RecpodError(f"{to} is inside the bundle, which never changes. Choose another.")
    destination.check_is_model(model)
    destination.check_backend(model, form, BACKENDS[form])
    signature = signature_of(bundle.path)
    if not force and form != "onnx":  # here too, so that a refusal comes before the work
        destination.check_signature(model, signature)
    graph = predictor_of(bundle).dense_graph() if form == "onnx" else None
    _check_index(bundle, index)
    cases = heldout.read(run) if quantize or index else None
    if not force:
        gate.check(candidate, model)

    config = ModelConfig(name=name, backend=BACKENDS[form])
    config.version_policy.latest.num_versions = 1

    def write(draft: Path) -> None:
        if graph:
            from recpod.exports.dense import write_dense

            config.CopyFrom(write_dense(graph, draft, config))
        else:
            write_bundle(draft)
        if card := candidate.card:
            card.write(draft)

    def write_bundle(draft: Path) -> None:
        earlier = mirror(url) if url and delta and model.names() else path
        if not (delta and write_delta(bundle, earlier, draft)):
            _copy(bundle, draft)
        if quantize:
            from recpod.exports.quantizing import quantize_tables

            quantize_tables(bundle.path, draft, cases)
        if index:
            from recpod.exports.indexing import add_index

            add_index(draft, cases)
        if form == "triton":
            from recpod.exports.triton import add_model_file

            config.CopyFrom(add_model_file(draft, config))
        if force or _follows_forced(model, signature):
            mark_forced(draft)

    def admit(draft: Path) -> None:
        if not force:
            onnx = draft / repository.ONNX
            destination.check_signature(model, onnx if form == "onnx" else signature)
        destination.keep_config(model, config)

    number = str(repository.add_version(model, write, admit))
    return str(url / number) if url else path / number


def _check_index(bundle: Bundle, index: bool) -> None:
    items = task_of(bundle.manifest).indexable_items(bundle.manifest)
    if not index:
        if items >= _MANY_ITEMS and "index" not in bundle.manifest:
            log.info(f"Each request will score all {items:,} items. --index makes that faster.")
        return
    import_extra("faiss", "index")
    if items < _FEWEST_INDEXED_ITEMS:
        raise RecpodError(
            "--index needs a sequence model that recommends from the vectors of "
            f"{_FEWEST_INDEXED_ITEMS:,} items or more."
        )


def _follows_forced(model: Folder, signature: Signature) -> bool:
    """A server may miss a forced version, and must then accept those that follow it."""
    number, old = destination.newest_version(model) or ("", None)
    return old == signature and model.has(f"{number}/{FORCED}")


def _copy(bundle: Bundle, draft: Path) -> None:
    """Not the permissions, which may be read-only."""
    for name in [*bundle.manifest["files"], MANIFEST]:
        (draft / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(bundle.path / name, draft / name)
