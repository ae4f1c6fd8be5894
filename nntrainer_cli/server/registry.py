"""The service for each kind of model. Only the module of the one in use is imported."""

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.errors import InputError
from nntrainer_cli.server.service import Service, ServiceOptions
from nntrainer_cli.system.lazy import import_member


def create_service(model: CompiledModel, options: ServiceOptions) -> Service:
    if model.signature.text and any(options.output_options):
        raise InputError("--top and --embeddings are not for a language model")
    reference = "completions:CompletionService" if model.signature.text else "prediction:PredictionService"
    service: Service = import_member("nntrainer_cli.server", reference)(model, options)
    return service
