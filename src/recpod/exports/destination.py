"""Whether a model's folder may take a new version: whose it is, and what its callers expect."""

from pathlib import Path

from recpod.bundle import repository
from recpod.errors import RecpodError, import_extra, quote
from recpod.fs.folder import DENSE, MANIFEST, Folder
from recpod.fs.versions import NUMBER
from recpod.inference.tensors import TensorSpec
from recpod.serving import model_config
from recpod.serving.proto.messages import ModelConfig
from recpod.tasks.signature import Signature, incompatibility, parse_signature

_FORCE = "Choose another --name, or give --force if all its callers are ready for the change."


def check_is_model(model: Folder) -> None:
    """A folder is a model's if it has a config or a model, as in Triton. It may then hold more."""
    if model.has(""):
        raise RecpodError(f"{model} is a file. Choose another --to or --name.")
    models = (f"{n}/{name}" for n in _numbers(model) for name in (DENSE, repository.ONNX))
    if model.has(repository.CONFIG) or any(map(model.has, models)):
        return
    for name in model.files():
        if name != repository.STATE and "/." not in f"/{name}":
            raise RecpodError(
                f"{model} is not a model's folder: it holds other files, such as {quote(name)}. "
                "Choose another --to or --name."
            )


def newest_version(model: Folder) -> tuple[str, Signature | None] | None:
    """The version that callers use today: its number, and its signature unless it is ONNX.

    Versions that are unfinished, damaged or rolled back have no callers.
    """
    state = repository.RepositoryState.read(Path(str(model)))
    for number in _numbers(model):
        file = f"{number}/{MANIFEST}"
        manifest = model.read(file) if model.has(file) else b""
        if state.is_rolled_back(int(number), manifest):
            continue
        if signature := parse_signature(manifest):
            return number, signature
        if model.has(f"{number}/{repository.ONNX}"):
            return number, None
    return None


def check_signature(model: Folder, new: Signature | Path) -> None:
    """`new` is a bundle's signature, or an ONNX file."""
    newest = newest_version(model)
    if newest is None:
        return
    number, old = newest
    if old and isinstance(new, Signature):
        problem = incompatibility(old, new)
    elif not old and isinstance(new, Path):
        before = _onnx_tensors(model.read(f"{number}/{repository.ONNX}"))
        changed = sorted({tensor[0] for tensor in before ^ _onnx_tensors(new.read_bytes())})
        problem = f"These tensors differ: {', '.join(changed)}." if before and changed else None
    else:
        problem = "One is an ONNX model, which takes vectors, and the other takes raw ids."
    if problem:
        raise RecpodError(f"This model cannot replace {model}/{number}. {problem} {_FORCE}")


def check_backend(model: Folder, form: str, backend: str) -> None:
    config = _config(model)
    if config is not None:
        named = config.backend or config.platform.partition("_")[0]
        if named not in ("", backend):
            raise RecpodError(
                f"{model}/{repository.CONFIG} has the back end {quote(named)}, and --format {form} "
                f"needs {backend!r}. Choose another --name or --format."
            )


def keep_config(model: Folder, config: ModelConfig) -> None:
    """A config that exists is the operator's, and is never changed."""
    existing = _config(model)
    if existing is None:
        model.write(repository.CONFIG, model_config.to_text(config).encode())
        return
    for side in ("input", "output"):
        listed = {spec.name: spec for spec in model_config.declared(existing, side)}
        needed = {spec.name: spec for spec in model_config.declared(config, side)}
        shared = listed.keys() & needed.keys()
        changed = {name for name in shared if _conflict(listed[name], needed[name])}
        if side == "input" and listed and needed:
            required = {name for name, spec in needed.items() if not spec.optional}
            changed |= (listed.keys() - needed.keys()) | (required - listed.keys())
        if changed:
            raise RecpodError(
                f"{model}/{repository.CONFIG} has other {side}s than this model: "
                f"{', '.join(sorted(changed))}. Choose another --name, or delete that file to have "
                "it written again."
            )


def _numbers(model: Folder) -> list[str]:
    """The highest first."""
    return sorted(filter(NUMBER.fullmatch, model.names()), key=int, reverse=True)


def _config(model: Folder) -> ModelConfig | None:
    if not model.has(repository.CONFIG):
        return None
    return model_config.parse_text(model.read(repository.CONFIG), f"{model}/{repository.CONFIG}")


def _conflict(listed: TensorSpec, needed: TensorSpec) -> bool:
    """An operator may fix a size that the model leaves open."""
    sizes = zip(listed.shape[::-1], needed.shape[::-1], strict=False)
    return any(-1 not in pair and pair[0] != pair[1] for pair in sizes)


def _onnx_tensors(content: bytes) -> set[tuple[str, int, tuple[int, ...]]]:
    """Each input's and output's name, type and fixed sizes. A damaged file has none."""
    from google.protobuf.message import DecodeError

    try:
        graph = import_extra("onnx", "onnx").load_from_string(content).graph
    except DecodeError:
        return set()
    types = {tensor.name: tensor.type.tensor_type for tensor in (*graph.input, *graph.output)}
    return {
        (name, kind.elem_type, tuple(size.dim_value for size in kind.shape.dim))
        for name, kind in types.items()
    }
