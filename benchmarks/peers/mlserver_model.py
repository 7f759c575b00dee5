"""An MLServer runtime. MLServer's adaptive batching merges the requests."""

import scoring
from mlserver import MLModel
from mlserver.types import InferenceResponse, ResponseOutput


class Model(MLModel):
    async def load(self):
        return bool(scoring.backend(self.settings.parameters.uri))

    async def predict(self, payload):
        bundle = self.settings.parameters.uri
        inputs = [
            (t.name, getattr(t.datatype, "value", t.datatype), t.shape, t.data.root)
            for t in payload.inputs
        ]
        (result,), outputs = scoring.backend(bundle).run([scoring.admit(bundle, inputs)]), []
        for name, array in result.outputs.items():
            text = array.dtype == object
            data = [id_.encode() for id_ in array.flat] if text else array.ravel().tolist()
            outputs.append(
                ResponseOutput(
                    name=name, shape=array.shape, datatype="BYTES" if text else "FP32", data=data
                )
            )
        return InferenceResponse(model_name=self.name, outputs=outputs)
