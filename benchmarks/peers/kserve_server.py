"""KServe's Python server. Its own batcher is a Kubernetes sidecar, so this model batches."""

import asyncio
import json
import os

import grpc
import kserve
import scoring
from kserve.protocol.rest.multiprocess.server import RESTServerProcess
from kserve.protocol.rest.server import RESTServer


class Model(kserve.Model):
    def __init__(self, name, bundle):
        super().__init__(name)
        self.bundle, self.waiting, self.ready = bundle, [], True
        scoring.backend(bundle)

    def __setstate__(self, state):
        """Each worker gets a pickled copy."""
        vars(self).update(state)
        scoring.backend(self.bundle)

    async def predict(self, payload, headers=None, response_headers=None):
        inputs = [(t.name, t.datatype, t.shape, t._raw_data or t.data) for t in payload.inputs]
        loop = asyncio.get_running_loop()
        self.waiting.append((scoring.admit(self.bundle, inputs), future := loop.create_future()))
        if len(self.waiting) == 1:
            loop.call_soon(self.run)
        outputs = []
        for name, array in (await future).outputs.items():
            outputs.append(
                kserve.InferOutput(
                    name, list(array.shape), "BYTES" if array.dtype == object else "FP32"
                )
            )
            outputs[-1].set_data_from_numpy(array, binary_data=payload.from_grpc)
        return kserve.InferResponse(payload.id or "0", self.name, outputs)

    def run(self):
        (works, futures), self.waiting = zip(*self.waiting, strict=True), []
        for future, result in zip(futures, scoring.backend(self.bundle).run(works), strict=True):
            if not future.done():
                future.set_result(result)


def keep_to_loopback():
    """It has no setting for its address."""
    make, add_port = RESTServer.__init__, grpc.aio._server.Server.add_insecure_port

    def made(self, *arguments, **options):
        make(self, *arguments, **options)
        self.config.host, self.config.access_log = "127.0.0.1", False

    RESTServer.__init__ = made
    grpc.aio._server.Server.add_insecure_port = lambda self, address: add_port(
        self, "127.0.0.1:" + address.rpartition(":")[2]
    )


if __name__ == "__main__":
    keep_to_loopback()
    RESTServerProcess.ping = lambda *_, **__: True  # or it kills a worker that takes 5 s to load
    kserve.ModelServer().start([Model(*each) for each in json.loads(os.environ["BUNDLES"]).items()])
