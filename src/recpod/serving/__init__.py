"""The server: the Open Inference Protocol over HTTP and gRPC, and plain JSON.

Each of these imports only those after it: `server`, `processes`, `client`, `protocols`, `control`,
`runtime`, `telemetry`, `model_config`, `backends`, `proto`, `settings`.
"""
