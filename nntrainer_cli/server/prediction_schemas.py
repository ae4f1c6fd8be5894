"""The OpenAPI operations of /predict and /v1/embeddings, from the model's features and its output schema."""

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.config.values import Dims
from nntrainer_cli.data import Preprocessing
from nntrainer_cli.data.keys.table import split_count, split_date
from nntrainer_cli.jobs.predictions import OutputSchema
from nntrainer_cli.server.openapi import Schema, describe_array, describe_object, describe_operation
from nntrainer_cli.server.receivers import MAX_EMBEDDING_INPUTS
from nntrainer_cli.server.request_reader import RequestReader
from nntrainer_cli.server.uploads import SUFFIX_BY_MEDIA_TYPE
from nntrainer_cli.tasks.outputs import OutputColumn

_TEXT: Schema = {"type": "string"}
_INTEGER: Schema = {"type": "integer"}
#: JSON has no infinity, which becomes null.
_NUMBER: Schema = {"type": ["number", "null"]}
_SCALAR: Schema = {"type": ["string", "number", "boolean", "null"]}
_NUMBER_CELL: Schema = {"type": ["number", "string", "null"]}
_DATA_URL: Schema = {"type": "string", "description": "The file's content, as data:;base64,..."}
_FILE: Schema = {"type": "string", "contentMediaType": "application/octet-stream"}


def _describe_row(model: CompiledModel, preprocessing: Preprocessing) -> Schema:
    keys = preprocessing.keys
    columns: dict[str, Schema] = dict.fromkeys(keys.get("features", ()), _NUMBER_CELL)
    for spec in keys.get("categories", ()):
        columns[split_count(spec)[0]] = _SCALAR | {"description": "A category."}
    for spec in keys.get("dates", ()):
        columns[split_date(spec)[0]] = _SCALAR | {"description": "A date or a time."}
    required = [] if keys.get("fill") else list(columns)
    texts = (keys.get("text") or ["text"]) if model.data.accepts_texts else []
    files = (*keys.get("pictures", ()), *keys.get("sounds", ()))
    others = (*keys.get("time", ()), *filter(None, [keys.get("group")]), *model.data.kept_columns())
    columns = (
        dict.fromkeys(others, _SCALAR)
        | columns
        | dict.fromkeys(texts, _TEXT)
        | dict.fromkeys(files, _DATA_URL)
    )
    return describe_object(columns, *required, *texts, *files)


def _describe_tensor(dims: Dims) -> Schema:
    return {
        "type": "array",
        "description": f"The {dims.size} numbers of a sample of shape {dims}, flat or nested.",
    }


def _describe_item(model: CompiledModel, preprocessing: Preprocessing, reader: RequestReader) -> Schema:
    signature = model.signature
    if model.data.accepts_texts and len(signature.inputs) == 1:
        pair = describe_array(_TEXT) | {"minItems": 2, "maxItems": 2}
        return {"anyOf": [_TEXT, pair, _describe_row(model, preprocessing)]}
    if reader.reads_rows:
        return _describe_row(model, preprocessing)
    tensors = {signature.names_of(name)[0]: _describe_tensor(dims) for name, dims in signature.inputs.items()}
    if len(tensors) > 1:
        return describe_object(tensors, *tensors)
    return {"anyOf": [_DATA_URL, *tensors.values()]} if reader.reads_media else next(iter(tensors.values()))


def _describe_ranking(column: OutputColumn) -> dict[str, Schema]:
    position_count, rank_count = column.shape
    fields = {"class": _TEXT, "index": _INTEGER, "score": _NUMBER}
    if rank_count > 1:
        fields |= {"top": describe_array(describe_object(fields, *fields))}
    return {"positions": describe_array(describe_object(fields, *fields))} if position_count > 1 else fields


def _describe_prediction(schema: OutputSchema) -> Schema:
    fields: dict[str, Schema] = {}
    for column in schema.columns:
        by_kind: dict[str, Schema] = {
            "scalar": _SCALAR,
            "list": describe_array(_TEXT),
            "object": {"type": "object", "additionalProperties": _NUMBER},
            "values": describe_array(_NUMBER)
            | {"minItems": schema.value_count, "maxItems": schema.value_count},
        }
        if column.kind == "ranking":
            fields |= _describe_ranking(column)
        elif column.kind == "records":
            fields[column.name] = describe_array(describe_object(dict.fromkeys(column.headers, _SCALAR)))
        elif column.kind in by_kind:
            fields[column.name] = by_kind[column.kind]
    locations = {"file": _TEXT, "sample": _INTEGER, "row": _INTEGER, "time": _NUMBER, "text": _TEXT}
    locations |= dict.fromkeys(schema.location_fields, _TEXT)
    if schema.kept:
        locations["kept"] = describe_object(dict.fromkeys(schema.kept, _TEXT))
    return describe_object(locations | fields, "file", *fields)


def describe_predict(
    model: CompiledModel, preprocessing: Preprocessing, reader: RequestReader, schema: OutputSchema
) -> Schema:
    response = {
        "predictions": describe_array(_describe_prediction(schema)),
        "warnings": describe_array(_TEXT),
    }
    operation = describe_operation(
        "Predict for each item of a list, or for uploaded files",
        describe_array(_describe_item(model, preprocessing, reader)),
        describe_object(response, "predictions"),
    )
    content, suffixes = operation["requestBody"]["content"], {path.suffix for path in reader.formats}
    content["multipart/form-data"] = {"schema": describe_object({"file": describe_array(_FILE)}, "file")}
    for media_type, suffix in SUFFIX_BY_MEDIA_TYPE.items():
        if suffix in suffixes or not suffix:
            content[media_type] = {"schema": _FILE}
    return operation


def describe_embeddings() -> Schema:
    texts = describe_array(_TEXT) | {"minItems": 1, "maxItems": MAX_EMBEDDING_INPUTS}
    request = {
        "input": {"anyOf": [_TEXT, texts]},
        "model": _TEXT,
        "encoding_format": {"enum": ["float", "base64"]},
        "dimensions": _INTEGER,
    }
    item = {"object": _TEXT, "index": _INTEGER, "embedding": {"anyOf": [describe_array(_NUMBER), _TEXT]}}
    response = {
        "object": _TEXT,
        "data": describe_array(describe_object(item, *item)),
        "model": _TEXT,
        "usage": describe_object({"prompt_tokens": _INTEGER, "total_tokens": _INTEGER}),
    }
    return describe_operation(
        "Embed texts, as in OpenAI's API",
        describe_object(request, "input"),
        describe_object(response, *response),
    )
