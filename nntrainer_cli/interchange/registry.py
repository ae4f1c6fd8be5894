"""The formats of `import` and `export`: how each is recognised, its options, and the function that converts it.

A format's module is imported only when it is used.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nntrainer_cli.errors import InputError
from nntrainer_cli.quantization.types import MIXTURES, QUANTIZATION_TYPES
from nntrainer_cli.system.extras import require_extra
from nntrainer_cli.system.lazy import import_member

if TYPE_CHECKING:
    from nntrainer_cli.interchange.export import ExportRequest, ExportResult

HUB_PREFIX = "hf:"
C_TARGETS = ("host", "aarch64", "arm32", "portable")
EXPORT_QUANTIZATIONS = [*QUANTIZATION_TYPES, *MIXTURES]
IMPORT_QUANTIZATIONS = [
    *(name for name, each in QUANTIZATION_TYPES.items() if each.ggml_id is not None),
    *MIXTURES,
]
#: The options that choose and change the MODEL.ini onto which an importer maps weights.
MODEL_OPTIONS = ("model", "overrides", "unset", "plugins")
_IR_OPTIONS = ("verify", "no_verify", "pixel_scale")
_C_OPTIONS = ("target", "prefix", "inference_only", "memory_budget", "batch_size", "threads", "seed")
_QUANTIZE_ON_EXPORT = {"quantize": "'nntrainer export' quantises any model"}
_ONLY_ADAPTERS = {"model": "it has no adapter_config.json, and only an adapter goes with a MODEL.ini"}


@dataclass(frozen=True)
class Format:
    #: For messages, such as "an ONNX model".
    description: str
    #: `module:function`, relative to this package.
    converter: str
    #: The parameters of the command that it accepts, besides those that every format does.
    options: Sequence[str] = ()
    #: For an option that it rejects: the reason, or what to use instead.
    hints: Mapping[str, str] = field(default_factory=dict)
    #: The optional package that its module imports.
    package: str = ""
    #: Whether `-o` names a directory, so that `--format` selects the exporter.
    is_directory: bool = False
    #: Recognises an importer's source. By default, a format's name is its file suffix.
    matches: Callable[[Path], bool] | None = None
    #: The error of an exporter that does not accept a language model.
    language_model_error: str = ""

    def load_converter(self) -> Callable[..., Any]:
        if self.package:
            require_extra(self.package)
        converter: Callable[..., Any] = import_member(str(__package__), self.converter)
        return converter

    def export_model(self, request: ExportRequest, **options: Any) -> ExportResult:
        converter: Callable[..., ExportResult] = self.load_converter()
        if self.language_model_error and request.model.graph.rows_are_tokens:
            raise InputError(self.language_model_error)
        return converter(request, **options)


#: Each is called as `converter(source, output, force, **options) -> ImportResult`. The first match is used.
IMPORTERS = {
    "peft": Format(
        "a PEFT adapter",
        "huggingface.peft:import_adapter",
        MODEL_OPTIONS,
        matches=lambda source: (source / "adapter_config.json").exists(),
    ),
    "hf": Format(
        "a Hugging Face model",
        "huggingface.hub:import_pretrained",
        ("quantize",),
        _ONLY_ADAPTERS,
        matches=lambda source: str(source).startswith(HUB_PREFIX) or source.is_dir(),
    ),
    "gguf": Format("a GGUF model", "gguf.reading:import_gguf", ("quantize",), _ONLY_ADAPTERS, "gguf"),
    "onnx": Format(
        "an ONNX model",
        "onnx.importing:import_onnx",
        (*_IR_OPTIONS, "input_shapes"),
        _QUANTIZE_ON_EXPORT,
        "onnx",
    ),
    "tflite": Format(
        "a TFLite model", "tflite.importing:import_tflite", _IR_OPTIONS, _QUANTIZE_ON_EXPORT, "tflite"
    ),
    "safetensors": Format(
        "a state dict",
        "torch.importing:import_state_dict",
        (*MODEL_OPTIONS, "skip_weights"),
        _QUANTIZE_ON_EXPORT,
    ),
}
#: Each is called as `converter(ExportRequest, **options) -> ExportResult`.
EXPORTERS = {
    "bin": Format("a .bin file", "weights:export_weights", ("quantize",)),
    "safetensors": Format("a .safetensors file", "weights:export_weights", ("quantize",)),
    "onnx": Format(
        "an .onnx file",
        "onnx.exporting:export_onnx",
        ("with_preprocessing",),
        {"quantize": "an ONNX model is float32"},
        "onnx",
        language_model_error="a language model has no ONNX form here; export a .gguf file, or use --format hf",
    ),
    "tflite": Format(
        "a .tflite file",
        "tflite.exporting:export_tflite",
        ("with_preprocessing",),
        {"quantize": "for an int8 file, export the result of 'nntrainer quantize'"},
        "tflite",
        language_model_error="a language model has no TFLite form here; export a .gguf file, or use --format hf",
    ),
    "gguf": Format("a .gguf file", "gguf.writing:export_gguf", ("quantize",), package="gguf"),
    "ini": Format("an .ini file", "compiled:export_model_file", ("quantize",)),
    "peft": Format(
        "--format peft",
        "huggingface.peft:export_adapter",
        hints={"quantize": "an adapter is float32"},
        is_directory=True,
    ),
    "hf": Format("--format hf", "huggingface.exporting:export_merged", ("quantize",), is_directory=True),
    "c": Format(
        "--format c",
        "c.exporting:export_c",
        _C_OPTIONS,
        {
            "quantize": "C holds the weights as model_tensor_type in [Model] says",
            "with_preprocessing": "a C project always has the preprocessing",
        },
        is_directory=True,
    ),
}
DIRECTORY_FORMATS = [name for name, exporter in EXPORTERS.items() if exporter.is_directory]


def _join_alternatives(items: Sequence[str]) -> str:
    return " or ".join(filter(None, (", ".join(items[:-1]), items[-1])))


def find_importer(source: Path) -> str | None:
    """Return the name of the first format in IMPORTERS that recognises `source`."""
    for name, importer in IMPORTERS.items():
        if importer.matches(source) if importer.matches else source.suffix.lower() == f".{name}":
            return name
    return None


def select_importer(source: Path) -> str:
    if name := find_importer(source):
        return name
    suffixes = [f".{name}" for name, importer in IMPORTERS.items() if not importer.matches]
    raise InputError(
        f"expected a directory, {HUB_PREFIX}OWNER/NAME or a {_join_alternatives(suffixes)} file",
        location=source,
        hint="A .pt or .pth file can run code when it is read, so save its state dict with safetensors.torch.save_file",
    )


def select_exporter(output: Path) -> str:
    """Return the name of the format in EXPORTERS that the suffix of `output` stands for."""
    suffixes = [f".{name}" for name, exporter in EXPORTERS.items() if not exporter.is_directory]
    if output.suffix.lower() not in suffixes:
        raise InputError(
            f"the extension gives the format; expected {_join_alternatives(suffixes)}, or --format for a directory",
            location=output,
        )
    return output.suffix.lower()[1:]


def check_options(formats: Mapping[str, Format], name: str, flags: Mapping[str, str]) -> None:
    """Reject an option that only other formats accept. `flags` has the spelling of each provided parameter."""
    selected = formats[name]
    for option, flag in flags.items():
        accepting = [each.description for each in formats.values() if option in each.options]
        if accepting and option not in selected.options:
            hint = f"; {selected.hints[option]}" if option in selected.hints else ""
            raise InputError(
                f"{flag} is for {_join_alternatives(accepting)}, not {selected.description}{hint}"
            )
