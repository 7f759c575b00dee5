"""The server: the Open Inference Protocol over HTTP and gRPC, and plain JSON."""
