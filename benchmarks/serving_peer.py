"""The peer of `serving.py`: a table model's ONNX export in ONNX Runtime, behind FastAPI.

It is set up for speed: uvloop and httptools, no access log, an `async` handler that needs no thread pool, one thread in
ONNX Runtime, the preprocessing inside the graph, and a declared response type, which Pydantic serializes in Rust.
"""

import argparse
import json
from datetime import date

import numpy as np
import onnxruntime
import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel, Field, create_model

EPOCH_DAYS = date(1970, 1, 1).toordinal()


class Prediction(BaseModel):
    name: str = Field(serialization_alias="class")
    index: int
    score: float
    outputs: list[float]


class Predictions(BaseModel):
    predictions: list[Prediction]


def create_application(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    metadata = json.loads(session.get_modelmeta().custom_metadata_map["nntrainer"])
    input_name, features, classes = session.get_inputs()[0].name, metadata["features"], metadata["classes"]
    cities, kinds = ({value: index for index, value in enumerate(each)} for each in metadata["vocabulary"])
    row_type = create_model(
        "Row", **dict.fromkeys(features, float) | {"city": str, "kind": str, "date": date}
    )
    application = FastAPI()

    def encode_row(row):
        *numbers, city, kind, day = vars(row).values()
        return [
            *numbers,
            cities.get(city.lower(), -1),
            kinds.get(kind.lower(), -1),
            day.toordinal() - EPOCH_DAYS,
        ]

    @application.post("/predict")
    async def predict(rows: list[row_type]) -> Predictions:
        inputs = np.array(list(map(encode_row, rows)), np.float32).reshape(len(rows), 1, 1, -1)
        predictions = []
        for scores in session.run(None, {input_name: inputs})[0].reshape(len(rows), -1).tolist():
            index = scores.index(score := max(scores))
            predictions.append(Prediction(name=classes[index], index=index, score=score, outputs=scores))
        return Predictions(predictions=predictions)

    @application.get("/health")
    async def get_health() -> dict[str, str]:
        return {"status": "ok"}

    return application


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--port", type=int, required=True)
    options = parser.parse_args()
    settings = {"loop": "uvloop", "http": "httptools", "access_log": False, "log_level": "error"}
    settings |= {"proxy_headers": False, "server_header": False}
    uvicorn.run(create_application(options.model), host="127.0.0.1", port=options.port, **settings)


if __name__ == "__main__":
    main()
