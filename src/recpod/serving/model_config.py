"""A model's `config.pbtxt`: reading it, what it asks for, and filling it in from the model."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from google.protobuf import json_format, text_format

from recpod.config import saved_text
from recpod.errors import RecpodError, quote, suggest
from recpod.inference.tensors import TensorSpec
from recpod.serving.backends.base import Backend
from recpod.serving.proto.messages import MESSAGES

ModelConfig = MESSAGES["ModelConfig"]
_DATA_TYPES = MESSAGES["Input"].DESCRIPTOR.fields_by_name["data_type"].enum_type
MOST_INSTANCES = 64


@dataclass(frozen=True)
class Policy:
    """How a model's requests queue. A size of 0 is no limit of the config's."""

    max_rows: int = 0
    preferred: tuple[int, ...] = ()
    delay: float = 0.0
    queue_size: int = 0
    deadline: float = 0.0
    instances: int = 1


class _Parser(text_format._Parser):
    """It skips what is inside a section that recpod does not read, and is strict elsewhere."""

    allow_unknown_field: bool

    def _MergeField(self, tokenizer: Any, message: Any) -> None:
        self.allow_unknown_field = message.DESCRIPTOR.name == "Unread"
        super()._MergeField(tokenizer, message)


def parse_text(raw: bytes, label: str) -> Any:
    config = ModelConfig()
    try:
        _Parser().ParseLines(saved_text(raw, "replace").splitlines(), config)
    except (text_format.ParseError, ValueError, RecursionError) as error:
        raise RecpodError(f"{label} is not a model config: {str(error)[:500]}") from None
    return config


def parse_json(text: str) -> Any:
    """The `config` of a load call."""

    def without_unread(value: Any, kind: Any) -> Any:
        if isinstance(value, list):
            return [without_unread(each, kind) for each in value]
        if not isinstance(value, dict) or kind is None or kind.GetOptions().map_entry:
            return value
        kinds = {name: f.message_type for f in kind.fields for name in (f.name, f.json_name)}
        own = {} if kind.name == "Unread" else value
        return {name: without_unread(each, kinds.get(name)) for name, each in own.items()}

    try:
        if not isinstance(given := json.loads(text), dict):
            raise ValueError("it is not a JSON object")
        return json_format.ParseDict(without_unread(given, ModelConfig.DESCRIPTOR), ModelConfig())
    except (json_format.ParseError, ValueError, TypeError, RecursionError) as error:
        raise RecpodError(
            f"The parameter 'config' is not a model config: {str(error)[:500]}"
        ) from None


def to_text(config: Any) -> str:
    return text_format.MessageToString(config, as_utf8=True, use_short_repeated_primitives=True)


def check(config: Any, name: str) -> None:
    """Refuse what would be served differently from what it asks."""
    if config.name not in ("", name):
        raise RecpodError(f"Its config has the name {quote(config.name)}, and its folder {name!r}.")
    tensors = [*config.input, *config.output]
    asked = {
        "sequence_batching": config.HasField("sequence_batching"),
        "a decoupled model_transaction_policy": config.model_transaction_policy.decoupled,
        "batch_input": config.batch_input,
        "batch_output": config.batch_output,
        "model_repository_agents": config.HasField("model_repository_agents"),
        "reshape": any(tensor.HasField("reshape") for tensor in tensors),
    }
    for feature in (feature for feature, used in asked.items() if used):
        raise RecpodError(f"Its config asks for {feature}, which recpod does not have.")
    if (
        config.max_batch_size < 0
        or min(config.dynamic_batching.preferred_batch_size, default=1) < 1
    ):
        raise RecpodError("Its config has a batch size that is not positive.")
    if not 1 <= policy(config).instances <= MOST_INSTANCES:
        raise RecpodError(f"Its config's instance_group must count 1 to {MOST_INSTANCES}.")
    for tensor in tensors:
        if tensor.data_type not in range(1, len(_DATA_TYPES.values)):
            raise RecpodError(f"Its config gives {quote(tensor.name)} no data_type.")


def chosen_versions(config: Any, present: Sequence[int]) -> list[int]:
    """Of those present, which are in rising order."""
    rule = config.version_policy
    if rule.HasField("specific"):
        return [version for version in present if version in rule.specific.versions]
    return list(present if rule.HasField("all") else present[-(rule.latest.num_versions or 1) :])


def policy(config: Any) -> Policy:
    batching = config.dynamic_batching
    return Policy(
        config.max_batch_size,
        tuple(sorted(batching.preferred_batch_size)),
        batching.max_queue_delay_microseconds / 1e6,
        batching.default_queue_policy.max_queue_size,
        batching.default_queue_policy.default_timeout_microseconds / 1e6,
        sum(group.count or 1 for group in config.instance_group) or 1,
    )


def declared(config: Any, side: str) -> list[TensorSpec]:
    """`side` is `input` or `output`."""
    batch, specs = (-1,) if config.max_batch_size else (), []
    for tensor in getattr(config, side):
        datatype = _DATA_TYPES.values[tensor.data_type].name[5:].replace("STRING", "BYTES")
        optional = side == "input" and tensor.optional
        specs.append(TensorSpec(tensor.name, datatype, (*batch, *tensor.dims), optional))
    return specs


def completed(given: Any, name: str, kind: str, backend: Backend) -> Any:
    """A copy, in which what `given` leaves out is as the model has it."""
    config = ModelConfig()
    config.CopyFrom(given)
    config.name = name
    if not config.platform and not config.backend:
        setattr(config, "platform" if kind == "ensemble" else "backend", kind)
    if not config.input and not config.output and not config.max_batch_size:
        config.max_batch_size = backend.max_rows
    for side, specs in (("input", backend.inputs), ("output", backend.outputs)):
        tensors, names = getattr(config, side), [spec.name for spec in specs]
        for tensor in (tensor for tensor in tensors if tensor.name not in names):
            hint = suggest(tensor.name, names)
            raise RecpodError(f"Its config has the {side} {quote(tensor.name)}. {hint}")
        named = {tensor.name for tensor in tensors}
        for spec in (spec for spec in specs if spec.name not in named):
            dims = spec.shape[1:] or (-1,) if config.max_batch_size else spec.shape
            data_type = "TYPE_" + spec.datatype.replace("BYTES", "STRING")
            tensor = tensors.add(name=spec.name, data_type=data_type, dims=dims)
            if side == "input":
                tensor.optional = spec.optional
                tensor.allow_ragged_batch = bool(backend.manifest) and -1 in dims
    if not config.version_policy.WhichOneof("choice"):
        config.version_policy.latest.num_versions = 1
    if kind != "ensemble":
        if config.max_batch_size:
            config.dynamic_batching.SetInParent()
        if not config.instance_group:
            config.instance_group.add(name=name, kind="KIND_CPU", count=1)
    return config
