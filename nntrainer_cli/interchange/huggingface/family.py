"""What makes a family of models, and a config.json whose every field is accounted for."""

import pkgutil
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from nntrainer_cli.data.tokenizer import read_json
from nntrainer_cli.errors import InputError
from nntrainer_cli.interchange.ir.tensors import ExternalTensor

Sections = dict[str, dict[str, Any]]
Tensors = dict[str, ExternalTensor]
#: Among an encoder's sections, not a layer: the values of the preprocessing that its weights are stored with.
PREPROCESSING = "preprocessing"
#: In an imported config.json: the commit of the repository that `_name_or_path` names.
COMMIT_FIELD = "_commit_hash"
#: These say which inner results a backbone class would give.
BACKBONE_FIELDS = ("out_features", "out_indices", "stage_names", "apply_layernorm", "reshape_hidden_states")
_REQUIRED: Any = object()
_FAMILIES = f"{__package__}.families"
#: Fields that have no bearing on what a model computes.
_HARMLESS = """
    model_type transformers_version transformers.js_config torch_dtype dtype use_cache initializer_range
    bos_token_id eos_token_id pad_token_id unk_token_id pretraining_tp is_llama_config cache_implementation
    id2label label2id task_specific_params unsloth_fixed unsloth_version gradient_checkpointing return_dict
    output_attentions output_hidden_states chunk_size_feed_forward attention_dropout tokenizer_class
"""
_ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), "swish"),
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh"), "tanh_gelu"),
    "gelu": "gelu",
    "relu": "relu",
}


class Config:
    """It notes which fields were read, so that `finish` can reject the others."""

    def __init__(self, values: Mapping[str, Any], origin: str, directory: Path | None = None) -> None:
        self.values, self.origin, self.directory = values, origin, directory
        #: The library's values for absent fields, where they differ between the families that share a description.
        self.defaults: dict[str, Any] = {}
        self._read: set[str] = set()

    def beside(self, name: str) -> Config | None:
        """Another JSON file of the model's directory, if it is there."""
        path = self.directory and self.directory / name
        return Config(read_json(path), str(path)) if path and path.exists() else None

    def error(self, key: str, cause: str) -> InputError:
        return InputError(f"{self.origin}: {key} = {self.values.get(key)!r:.100}: {cause}")

    def get(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        """A field that is null has its default. Numbers must be positive."""
        self._read.add(key)
        value = self.values.get(key, self.defaults.get(key))
        if value is None:
            if default is _REQUIRED:
                raise InputError(f"{self.origin}: the field '{key}' is missing")
            return default
        if type(value) not in (kind, int if kind is float else kind):
            raise self.error(key, f"expected a value of type {kind.__name__}")
        if kind in (int, float) and not 0 < value < 2**31:
            raise self.error(key, "expected a number above 0 and below 2^31")
        return value

    def get_count(self, key: str, default: int = 0) -> int:
        """Return an integer field that may be 0."""
        if type(value := self.values.get(key, self.defaults.get(key))) is int and value == 0:
            self.skip(key)
            return 0
        return int(self.get(key, int, default))

    def get_list(self, key: str, item_type: type, length: int, default: Any = _REQUIRED) -> list[Any]:
        """Return a field that must be a list of `length` values of `item_type`."""
        items: list[Any] = self.get(key, list, default)
        item_types = item_type, int if item_type is float else item_type
        if len(items) != length or any(type(item) not in item_types for item in items):
            raise self.error(key, f"expected {length} values of type {item_type.__name__}")
        return items

    def get_choice(
        self, key: str, choices: Collection[str], default: Any = _REQUIRED, cause: str = ""
    ) -> str:
        """Return a field that must be one of `choices`. `cause` replaces the error message that lists them."""
        if (value := self.get(key, str, default)) not in choices:
            raise self.error(key, cause or f"not supported; expected one of {', '.join(choices)}")
        return str(value)

    def skip(self, *keys: str) -> None:
        self._read.update(keys)

    def require(self, key: str, expected: Any) -> None:
        """Reject any value of `key` but `expected` and null. Unlike `finish`, this rejects false and 0 too."""
        self._read.add(key)
        if self.values.get(key) not in (None, expected):
            raise self.error(key, f"not supported; expected {expected!r}")

    def activation(self, key: str, default: str) -> str:
        return _ACTIVATIONS[self.get_choice(key, _ACTIVATIONS, default)]

    def finish(self) -> None:
        """A field that is switched off, as null, false or 0, asks for nothing."""
        for key, value in self.values.items():
            if value and key not in self._read and key not in _HARMLESS.split() and not key.startswith("_"):
                raise self.error(key, "not supported, and without it the model might give other numbers")


@dataclass(frozen=True)
class Family:
    """Of language models. Its layers are named as the checkpoint's modules are, so that tensors need no table."""

    #: The class in Transformers.
    architecture: str
    describe: Callable[[Config], Sections]
    #: The architecture in a GGUF file, which is a module of `gguf.architectures`.
    gguf: str
    #: Whether the checkpoint holds projections as [in, out].
    transposed: bool = False
    #: From the name of a norm's layer, what the model adds to the checkpoint's weights of that norm.
    get_norm_offset: Callable[[str], float] = lambda layer: 0.0
    #: These edit the tensors in place: from a checkpoint's names and shapes to those of the layers, and back.
    import_tensors: Callable[[Config, Tensors], None] = lambda config, tensors: None
    export_tensors: Callable[[Config, Tensors], None] = lambda config, tensors: None
    #: The `model_type` of each multimodal model whose `text_config` may be of this family.
    multimodal_types: Collection[str] = ()
    #: Whether AutoModelForCausalLM loads only the text model of such a checkpoint, as the import does.
    loads_text_model_alone: bool = False


@dataclass(frozen=True)
class Encoder:
    """A family that makes one vector, or classes, of a text or an image.

    Its layers are named as the checkpoint's modules are, in lower case and without the `prefix`.
    """

    describe: Callable[[Config], Sections]
    #: What leads the names of the encoder's own tensors in a model with a head.
    prefix: str
    #: Patterns of the tensors that the model may do without.
    spare: Sequence[str]
    #: Changes those tensors that the layers want in another form.
    adapt: Callable[[Config, Tensors], None] = lambda config, tensors: None


def list_modules(package: str) -> list[str]:
    return [module.name for module in pkgutil.iter_modules(import_module(package).__path__)]


def _load_family(model_type: str) -> Family | Encoder:
    family: Family | Encoder = import_module(f"{_FAMILIES}.{model_type}").FAMILY
    return family


def all_families() -> dict[str, Family | Encoder]:
    return {name: _load_family(name) for name in list_modules(_FAMILIES)}


def families() -> dict[str, Family]:
    return {name: family for name, family in all_families().items() if isinstance(family, Family)}


def any_family_of(config: Config) -> Family | Encoder:
    """timm's own configs have no `model_type`."""
    known, is_timm = list_modules(_FAMILIES), "pretrained_cfg" in config.values
    model_type = config.get("model_type", str, "timm_wrapper" if is_timm else _REQUIRED).replace("-", "_")
    if model_type not in known:
        raise config.error(
            "model_type", f"this architecture is not supported; expected one of {', '.join(known)}"
        )
    family = _load_family(model_type)
    if isinstance(family, Family):
        config.require("is_causal", True)
        config.skip("auto_map")  # code from before Transformers had the class, which it runs only on request
        classes = config.get("architectures", list, [family.architecture])
        # Transformers goes by `model_type`, so the class of a related family does no harm.
        if family.architecture not in classes and all(
            each.architecture not in classes for each in families().values()
        ):
            raise config.error(
                "architectures", f"expected {family.architecture}, which predicts the next token"
            )
    return family


def family_of(config: Config) -> Family:
    if not isinstance(family := any_family_of(config), Family):
        raise config.error("model_type", "expected a language model")
    return family


def each_copy(values: list[Any]) -> str:
    """The value of a key in a repeated block, from that of each copy."""
    period = next(n for n in range(1, len(values) + 1) if values[n:] == values[: len(values) - n])
    texts = (f"({value})" if "," in str(value) else str(value) for value in values[:period])
    return str(values[0]) if period == 1 else f"cycle({', '.join(texts)})"
