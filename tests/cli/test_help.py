"""The help of every option, argument and key of a model is written in whole sentences."""

import re

import click
import pytest

from nntrainer_cli.cli.main import cli
from nntrainer_cli.config.repeat import RepeatSettings
from nntrainer_cli.config.settings import ModelSettings
from nntrainer_cli.graph.backbone import BackboneSettings
from nntrainer_cli.graph.layer import LAYERS
from nntrainer_cli.optimizers.rates import RATE_SCHEDULES
from nntrainer_cli.optimizers.rules import OPTIMIZERS

MIN_WORD_COUNT = 4
#: Openings that mark a fragment: a preposition with no clause after it, a question word, a label, or a verb
#: without its subject.
FRAGMENT_OPENING = re.compile(
    r"(Of|For|In|As|With|By default) [^,]*$|(What|Whether|Where|How) |[A-Z]\w*: |(Added|Adds|Gives|Given|No effect)\b"
)


def is_sentence(text):
    return bool(
        text
        and text[0].isupper()
        and text.endswith(".")
        and len(text.split(". ")[0].split()) >= MIN_WORD_COUNT
        and not FRAGMENT_OPENING.match(text)
    )


@pytest.mark.parametrize(
    "text",
    [
        None,
        "Of all random numbers.",
        "Override the model's.",
        "C: leave out training.",
        "Stop after N updates",
    ],
)
def test_a_fragment_is_detected(text):
    assert not is_sentence(text)


def test_every_option_and_argument_has_a_sentence():
    context = click.Context(cli)
    commands = [cli, *(cli.get_command(context, name) for name in cli.list_commands(context))]
    texts = {
        f"{command.name} {parameter.opts[0]}": parameter.help
        for command in commands
        for parameter in command.params
        if not getattr(parameter, "hidden", False)
    }
    assert {"train --seed", "train model"} <= texts.keys()
    assert {name: text for name, text in texts.items() if not is_sentence(text)} == {}


def test_every_key_of_the_model_and_its_layers_has_a_sentence():
    classes = [ModelSettings, RepeatSettings, BackboneSettings]
    classes += [*LAYERS.classes.values(), *OPTIMIZERS.classes.values(), *RATE_SCHEDULES.classes.values()]
    texts = {
        f"{cls.__name__}.{key}": declared.doc
        for cls in classes
        if cls.__module__.startswith("nntrainer_cli.")
        for key, declared in cls.properties().items()
    }
    assert "FullyConnected.unit" in texts
    assert {name: text for name, text in texts.items() if not is_sentence(text)} == {}
