"""What KServe and MLServer call: recpod's own kernels, so that only the servers differ."""

import functools
from pathlib import Path

from recpod.inference.tensors import Tensors, from_values
from recpod.serving.runtime import process_setup


@functools.cache
def backend(bundle):
    process_setup.tune_process()
    from recpod.serving.backends.bundle import open_bundle

    opened = open_bundle(Path(bundle))
    opened.warm()
    process_setup.settle()
    return opened


def admit(bundle, inputs):
    """`inputs` are (name, datatype, shape, raw bytes or a list of values)."""
    layout = tuple((name, datatype, tuple(shape)) for name, datatype, shape, _ in inputs)
    blobs = [
        data if isinstance(data, bytes) else from_values(header, data)
        for header, (*_, data) in zip(layout, inputs, strict=True)
    ]
    return backend(bundle).admit(Tensors.joined(layout, blobs))
