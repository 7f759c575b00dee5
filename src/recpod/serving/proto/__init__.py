"""The protobuf messages of the gRPC protocol and of `config.pbtxt`."""
