"""A sentence model in ONNX form, from the Hugging Face hub or from a folder."""

import functools
import hashlib
import importlib.util
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from recpod.errors import RecpodError, import_extra, quote
from recpod.io.spool import slices

log = logging.getLogger(__name__)

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"
VARIABLE = "RECPOD_TEXT_MODEL"
_MODULES = "huggingface_hub", "onnxruntime", "tokenizers"
_TOKENIZER, _GRAPHS = "tokenizer.json", ("onnx/model.onnx", "model.onnx")
_MOST_TOKENS, _TOKENS_AT_ONCE, _TEXTS_AT_ONCE = 128, 1024, 1 << 14


class ModelSource(NamedTuple):
    name: str
    """On the hub, or a folder's path."""
    revision: str | None = None
    sha256: str | None = None
    """Of its files, if they must be those of an earlier use."""


def is_installed() -> bool:
    return all(map(importlib.util.find_spec, _MODULES))


class SentenceModel:
    """The mean of a transformer's token states, as in Sentence-BERT (Reimers and Gurevych 2019)."""

    def __init__(self, wanted: ModelSource) -> None:
        _, onnxruntime, tokenizers = (import_extra(module, "text") for module in _MODULES)
        self.source, (graph, tokenizer) = _locate(wanted)
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        try:
            self._tokenize = functools.partial(
                tokenizers.Tokenizer.from_file(tokenizer).compile().encode,
                padding=None,
                truncation=tokenizers.Truncation(_MOST_TOKENS),
            )
            self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
            self.width = self._run([self._tokenize("a word").ids]).shape[1]
        except Exception as error:  # neither library's errors have a class in common
            raise RecpodError(
                f"{wanted.name} is not a sentence model that recpod can run: {quote(error, 200)}."
            ) from None

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        """Only texts of one length go together, so none is padded and none affects another."""
        vectors = np.empty((len(texts), self.width), np.float32)
        for part in slices(len(texts), _TEXTS_AT_ONCE):
            tokens = [self._tokenize(text).ids for text in texts[part]]
            lengths = np.array([len(ids) for ids in tokens])
            for length in np.unique(lengths):
                alike = np.flatnonzero(lengths == length)
                for batch in slices(len(alike), _TOKENS_AT_ONCE // length):
                    rows = alike[batch]
                    vectors[part.start + rows] = self._run([tokens[row] for row in rows])
            if part.stop < len(texts):
                log.info(f"{part.stop:,} of {len(texts):,} texts have their vectors.")
        return vectors

    def _run(self, tokens: Sequence[Sequence[int]]) -> np.ndarray:
        ids = np.array(tokens, np.int64)
        inputs = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "token_type_ids": np.zeros_like(ids),
        }
        wanted = {tensor.name: inputs[tensor.name] for tensor in self._session.get_inputs()}
        states = self._session.run(None, wanted)[0]
        return states.mean(1) if states.ndim == 3 else states


def _locate(wanted: ModelSource) -> tuple[ModelSource, list[Path]]:
    """A copy in the folder that `VARIABLE` names stands in for an earlier run's model."""
    copy = os.environ.get(VARIABLE)
    files = _files_in(Path(copy).expanduser()) if copy and wanted.sha256 else None
    if files and _sha256(files) == wanted.sha256:
        return wanted, files
    remedy = "Set items.text to another model or folder, or to `words`, which needs no model."
    if wanted.sha256:
        remedy = f"Put the model that trained in a folder, and name that folder in {VARIABLE}."
    folder = Path(wanted.name).expanduser()
    if wanted.revision is None and (folder.is_dir() or folder.is_absolute()):
        source, files = ModelSource(str(folder.resolve())), _files_in(folder)
        if files is None:
            raise RecpodError(f"{folder} lacks {_TOKENIZER} or {_GRAPHS[0]}. {remedy}")
    else:
        files = _download(wanted, remedy)
        source = ModelSource(wanted.name, files[1].parent.name)
    source = source._replace(sha256=_sha256(files))
    if wanted.sha256 not in (None, source.sha256):
        raise RecpodError(f"The sentence model {wanted.name} has changed since training. {remedy}")
    return source, files


def _files_in(folder: Path) -> list[Path] | None:
    graphs = [folder / name for name in _GRAPHS if (folder / name).is_file()]
    return [graphs[0], folder / _TOKENIZER] if graphs and (folder / _TOKENIZER).is_file() else None


def _download(wanted: ModelSource, remedy: str) -> list[Path]:
    download = import_extra("huggingface_hub", "text").hf_hub_download
    try:
        tokenizer = Path(download(wanted.name, _TOKENIZER, revision=wanted.revision))
        return [Path(download(wanted.name, _GRAPHS[0], revision=tokenizer.parent.name)), tokenizer]
    except Exception as error:  # the client passes on those of its HTTP library
        raise RecpodError(
            f"The sentence model {quote(wanted.name)} is no folder, and the Hugging Face hub did "
            f"not give its {_TOKENIZER} and {_GRAPHS[0]} ({type(error).__name__}). {remedy}"
        ) from None


def _sha256(files: list[Path]) -> str:
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
