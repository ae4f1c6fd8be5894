"""Prints, as JSON, what `Model` computes from a trained project.

    python model_api.py MODEL_FILE WEIGHT_FILE [INPUT]

Without INPUT the model is a language model.
"""

import json
import sys

from nntrainer_cli import Model


def collect_model_results(model_file, weight_file, inference_input=None):
    model = Model.load(model_file, engine="numpy", threads=1).load_weights(weight_file)
    results = {"preprocessing": model.preprocessing}
    if inference_input:
        results["predictions"] = model.predict(inference_input)
    else:
        results["tokens"] = model.generate("the tea", max_tokens=8, temperature=0).tokens
    return json.loads(json.dumps(results, default=lambda array: array.tolist()))


if __name__ == "__main__":
    print(json.dumps(collect_model_results(*sys.argv[1:])))
