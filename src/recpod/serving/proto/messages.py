"""The protocol's messages and `config.pbtxt`, as classes of a pool of their own.

Triton's clients put messages of the same names in the default pool, and may share a process with
the server. Only fields that recpod reads or writes are here: protobuf skips the others.
"""

import re
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# A message is a line or more: its fields as `number:name:type`. `*` is a list, `key>value` a map,
# and a `?` before the type puts the field among those of which at most one is set.
_MESSAGES = """
Empty
Model 1:name:string 2:version:string
Verdict 1:value:bool
ServerMetadata 1:name:string 2:version:string 3:extensions:*string
TensorMetadata 1:name:string 2:datatype:string 3:shape:*int64
ModelMetadata 1:name:string 2:versions:*string 3:platform:string 4:inputs:*TensorMetadata
    5:outputs:*TensorMetadata
Parameter 1:bool_param:?bool 2:int64_param:?int64 3:string_param:?string 4:double_param:?double
    5:uint64_param:?uint64
Contents 1:bool_contents:*bool 2:int_contents:*int32 3:int64_contents:*int64
    4:uint_contents:*uint32 5:uint64_contents:*uint64 6:fp32_contents:*float
    7:fp64_contents:*double 8:bytes_contents:*bytes
Tensor 1:name:string 2:datatype:string 3:shape:*int64 4:parameters:string>Parameter
    5:contents:Contents
WantedTensor 1:name:string 2:parameters:string>Parameter
InferRequest 1:model_name:string 2:model_version:string 3:id:string 4:parameters:string>Parameter
    5:inputs:*Tensor 6:outputs:*WantedTensor 7:raw_input_contents:*bytes
InferResponse 1:model_name:string 2:model_version:string 3:id:string 4:parameters:string>Parameter
    5:outputs:*Tensor 6:raw_output_contents:*bytes
StreamResponse 1:error_message:string 2:infer_response:InferResponse
Duration 1:count:uint64 2:ns:uint64
InferStatistics 1:success:Duration 2:fail:Duration 3:queue:Duration 4:compute_input:Duration
    5:compute_infer:Duration 6:compute_output:Duration 7:cache_hit:Duration 8:cache_miss:Duration
BatchStatistics 1:batch_size:uint64 2:compute_input:Duration 3:compute_infer:Duration
    4:compute_output:Duration
ModelStatistics 1:name:string 2:version:string 3:last_inference:uint64 4:inference_count:uint64
    5:execution_count:uint64 6:inference_stats:InferStatistics 7:batch_stats:*BatchStatistics
    8:memory_usage:*Empty 9:response_stats:string>Empty
Statistics 1:model_stats:*ModelStatistics
IndexRequest 1:repository_name:string 2:ready:bool
IndexEntry 1:name:string 2:version:string 3:state:string 4:reason:string
Index 1:models:*IndexEntry
ControlParameter 1:bool_param:?bool 2:int64_param:?int64 3:string_param:?string
    4:bytes_param:?bytes
ControlRequest 1:repository_name:string 2:model_name:string 3:parameters:string>ControlParameter
ConfigResponse 1:config:ModelConfig
ModelConfig 1:name:string 2:platform:string 17:backend:string 25:runtime:string
    3:version_policy:VersionPolicy 4:max_batch_size:int32 5:input:*Input 6:output:*Output
    11:dynamic_batching:?DynamicBatching 13:sequence_batching:?Unread
    15:ensemble_scheduling:?Ensembling 7:instance_group:*InstanceGroup
    8:default_model_filename:string 9:cc_model_filenames:string>string
    10:metric_tags:string>string 14:parameters:string>ConfigParameter 20:batch_input:*Unread
    21:batch_output:*Unread 12:optimization:Unread 16:model_warmup:*Unread
    18:model_operations:Unread 19:model_transaction_policy:TransactionPolicy
    23:model_repository_agents:Unread 24:response_cache:Unread 26:model_metrics:Unread
Unread
VersionPolicy 1:latest:?Latest 2:all:?Empty 3:specific:?Specific
Latest 1:num_versions:uint32
Specific 1:versions:*int64
Input 1:name:string 2:data_type:DataType 3:format:Format 4:dims:*int64 5:reshape:Reshape
    6:is_shape_tensor:bool 7:allow_ragged_batch:bool 8:optional:bool 9:is_non_linear_format_io:bool
Output 1:name:string 2:data_type:DataType 3:dims:*int64 5:reshape:Reshape 4:label_filename:string
    6:is_shape_tensor:bool 7:is_non_linear_format_io:bool
Reshape 1:shape:*int64
DynamicBatching 1:preferred_batch_size:*int32 2:max_queue_delay_microseconds:uint64
    3:preserve_ordering:bool 4:priority_levels:uint64 5:default_priority_level:uint64
    6:default_queue_policy:QueuePolicy 7:priority_queue_policy:uint64>QueuePolicy
QueuePolicy 1:timeout_action:TimeoutAction 2:default_timeout_microseconds:uint64
    3:allow_timeout_override:bool 4:max_queue_size:uint32
InstanceGroup 1:name:string 4:kind:Kind 2:count:int32 6:rate_limiter:Unread 3:gpus:*int32
    8:secondary_devices:*Unread 5:profile:*string 7:passive:bool 9:host_policy:string
Ensembling 1:step:*Step 2:max_inflight_requests:uint32
Step 1:model_name:string 2:model_version:int64 3:input_map:string>string
    4:output_map:string>string 5:model_namespace:string
ConfigParameter 1:string_value:string
TransactionPolicy 1:decoupled:bool
"""
_ENUMS = {
    "DataType": "TYPE_ INVALID BOOL UINT8 UINT16 UINT32 UINT64 INT8 INT16 INT32 INT64 FP16 FP32 "
    "FP64 STRING BF16",
    "Format": "FORMAT_ NONE NHWC NCHW",
    "Kind": "KIND_ AUTO GPU CPU MODEL",
    "TimeoutAction": " REJECT DELAY",
}
_Field = descriptor_pb2.FieldDescriptorProto


def _add_field(message: Any, number: str, name: str, kind: str) -> None:
    field = message.field.add(number=int(number), name=name, label=_Field.LABEL_OPTIONAL)
    if kind[0] == "?":
        if not message.oneof_decl:
            message.oneof_decl.add(name="choice")
        field.oneof_index = 0
    elif kind[0] == "*" or ">" in kind:
        field.label = _Field.LABEL_REPEATED
    kind = kind.lstrip("?*")
    if ">" in kind:
        entry = message.nested_type.add(name=f"{name.title().replace('_', '')}Entry")
        entry.options.map_entry = True
        for part in zip("12", ("key", "value"), kind.split(">"), strict=True):
            _add_field(entry, *part)
        kind = f"{message.name}.{entry.name}"
    if kind.islower():
        field.type = getattr(_Field, f"TYPE_{kind.upper()}")
    else:
        field.type = _Field.TYPE_ENUM if kind in _ENUMS else _Field.TYPE_MESSAGE
        field.type_name = f".{kind}"


def _classes() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="recpod.proto", syntax="proto3")
    for name, text in _ENUMS.items():
        (prefix, *values), enum = text.split(" "), file.enum_type.add(name=name)
        for number, value in enumerate(values):
            enum.value.add(name=prefix + value, number=number)
    for name, *fields in map(str.split, re.split(r"\n(?=\S)", _MESSAGES.strip())):
        message = file.message_type.add(name=name)
        for field in fields:
            _add_field(message, *field.split(":"))
    added = descriptor_pool.DescriptorPool().AddSerializedFile(file.SerializeToString())
    return {n: message_factory.GetMessageClass(d) for n, d in added.message_types_by_name.items()}


MESSAGES = _classes()


def to_json(message: Any) -> dict[str, Any]:
    """As Triton writes a config: with defaults, and with 64-bit integers as numbers."""

    def value(field: Any, given: Any) -> Any:
        if field.message_type:
            return to_json(given)
        if field.enum_type and given in field.enum_type.values_by_number:
            return field.enum_type.values_by_number[given].name
        return given

    found: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        own, kind = getattr(message, field.name), field.message_type
        if kind and kind.GetOptions().map_entry:
            found[field.name] = {str(key): value(kind.fields[1], own[key]) for key in sorted(own)}
        elif hasattr(own, "append"):
            found[field.name] = [value(field, each) for each in own]
        elif not field.has_presence or message.HasField(field.name):
            found[field.name] = value(field, own)
    return found
