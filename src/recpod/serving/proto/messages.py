"""A class for each message of `messages.proto`. `messages.pyi` lists them with their fields.

They are built from the compiled descriptor set, in a private pool. The module that protoc would
write uses the default pool, where Triton's clients put theirs, and runs only on a release of
protobuf as new as protoc's.
"""

from importlib import resources

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_COMPILED = resources.files(__package__).joinpath("messages.binpb").read_bytes()
_FILES = descriptor_pb2.FileDescriptorSet.FromString(_COMPILED).file
_POOL = descriptor_pool.DescriptorPool()

globals().update(message_factory.GetMessages(_FILES, _POOL))
DESCRIPTOR = _POOL.FindFileByName("messages.proto")
