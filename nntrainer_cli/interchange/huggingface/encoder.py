"""The encoder block that BERT and the vision transformers share, and what their heads have in common."""

from collections import Counter
from collections.abc import Collection
from typing import Any, NamedTuple

from nntrainer_cli.data.limits import MAX_CLASS_NAME_CHARACTERS
from nntrainer_cli.interchange.huggingface.family import Config, Sections

#: Transformers' defaults for BERT, RoBERTa, ViT and DINOv2.
BASE_DEFAULTS = {
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
}


class Names(NamedTuple):
    """A family's names for the modules of a block."""

    query: str
    key: str
    value: str
    mixed: str
    attention_norm: str
    up: str
    down: str
    feed_forward_norm: str


class Block(NamedTuple):
    names: Names
    width: int
    heads: int
    hidden: int
    activation: str
    epsilon: float
    #: Whether a norm comes before each half of the block, and not after it.
    norms_first: bool = False
    #: Whether each half's result has a learnt factor for each column.
    scaled: bool = False
    attention_bias: bool = True

    def norm(self) -> dict[str, Any]:
        return {"type": "layer_normalization", "axis": 3, "epsilon": self.epsilon}

    def _half(self, source: str, norm: str, layers: Sections, scale: str, total: str) -> Sections:
        layers = layers | ({scale: {"type": "layer_scale"}} if self.scaled else {})
        layers[total] = {"type": "addition", "input_layers": f"{source}, {list(layers)[-1]}"}
        return {norm: self.norm()} | layers if self.norms_first else layers | {norm: self.norm()}

    def repeated(self, block: str, times: int) -> Sections:
        names, projections = self.names, self.names[:3]
        source, no_bias = names.attention_norm if self.norms_first else block, not self.attention_bias
        attention = {
            name: linear(self.width, input_layers=source, disable_bias="true" * no_bias)
            for name in projections
        }
        sources = ", ".join(projections)
        attention["attention"] = {"type": "self_attention", "input_layers": sources, "num_heads": self.heads}
        attention[names.mixed] = linear(self.width)
        sections = self._half(block, names.attention_norm, attention, "layer_scale1", "attended")
        feed_forward = {
            names.up: linear(self.hidden, activation=self.activation),
            names.down: linear(self.width),
        }
        sections |= self._half(
            list(sections)[-1], names.feed_forward_norm, feed_forward, "layer_scale2", "fed"
        )
        return {block: {"type": "repeat", "times": times, "through": list(sections)[-1]}} | sections


def usual_block(config: Config, names: Names) -> Block:
    config.defaults |= BASE_DEFAULTS
    width, heads, hidden = (
        config.get(key, int) for key in ("hidden_size", "num_attention_heads", "intermediate_size")
    )
    activation, epsilon = config.activation("hidden_act", "gelu"), config.get("layer_norm_eps", float, 1e-12)
    return Block(names, width, heads, hidden, activation, epsilon)


def linear(unit: int, **keys: object) -> dict[str, Any]:
    return {"type": "linear", "unit": unit, **keys}


def skip_dropout(config: Config) -> None:
    """It is a setting of training, and a short tuning does as well without."""
    config.skip(*(key for key in config.values if "dropout" in key), "drop_path_rate")


def classifies(config: Config, classifier: str, headless: Collection[str]) -> bool:
    """Whether the model's class ends in `classifier`. Those that end in one of `headless` lose any head of theirs."""
    config.skip("finetuning_task", "problem_type")
    classes = [str(name) for name in config.get("architectures", list, [])]
    if any(name.endswith(classifier) for name in classes):
        return True
    if classes and not any(name.endswith(tuple(headless)) for name in classes):
        endings = ", ".join((classifier, *headless))
        raise config.error(
            "architectures", f"its head is not supported; expected a class that ends in {endings}"
        )
    return False


def class_names(names: Collection[object]) -> list[str]:
    """ImageNet has some twice, which are told apart by their numbers. A single output is no class."""
    texts = [str(name)[: MAX_CLASS_NAME_CHARACTERS - 16] for name in names]
    counts = Counter(texts)
    unique = [text if counts[text] == 1 else f"{text} ({index})" for index, text in enumerate(texts)]
    return unique if len(unique) > 1 else []


def classifier(config: Config, name: str) -> tuple[Sections, list[str]]:
    """The last layer, which gives logits, and the classes' names if the config has them."""
    labels = config.get("id2label", dict, {})
    if labels.keys() != set(map(str, range(len(labels)))):
        raise config.error("id2label", "expected a name for each number from 0 on")
    count = config.get("num_labels", int, len(labels) or 2)
    if labels and count != len(labels):
        raise config.error("num_labels", f"id2label has {len(labels)}")
    return {name: linear(count)}, class_names([labels[str(index)] for index in range(len(labels))])
