"""An ensemble as one ordinary model file: the members' layers side by side, and their mean before the loss."""

from collections.abc import Sequence
from dataclasses import replace

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.config.model_file import RESERVED
from nntrainer_cli.config.section import Section
from nntrainer_cli.config.values import Connection
from nntrainer_cli.errors import InputError
from nntrainer_cli.tuning.outputs import get_output_activation
from nntrainer_cli.tuning.sections import Sections, compile_sections, get_inputs, get_layers, set_key

#: These keys of [Model] name layers, or give them weights.
_LAYER_SETTINGS = ("weights", "freeze", "unfreeze", "lora_rank")


def get_member_name(index: int, name: str) -> str:
    return f"member{index + 1}/{name}"


def get_head_name(model: CompiledModel) -> str:
    """Return the section that the loss reads. In an ensemble, the layer that averages takes that name."""
    source = model.graph.by_name[model.graph.labels[0].inputs[0].name]
    return source.origin or source.name


def create_loss_sections(model: CompiledModel, sections: Sections, head_type: str) -> Sections:
    """Return the layers that end a model: a head of `head_type`, with what makes it the input of `model`'s loss."""
    name, loss = get_head_name(model), model.graph.labels[0]
    loss_sections = {name: Section(name, sections["model"].location)}
    set_key(loss_sections, name, "type", head_type)
    if _is_activation_in_loss(model, sections):
        set_key(loss_sections, name, "activation", get_output_activation(loss))
    elif loss.name in sections:
        loss_sections[loss.name] = sections[loss.name].without("input_layers")
    return loss_sections


def _is_activation_in_loss(model: CompiledModel, sections: Sections) -> bool:
    """Whether `loss = cross` has made the last activation a part of the loss layer."""
    return (model.settings.loss or "").lower() == "cross" and model.graph.labels[0].name not in sections


def _find_shared_layers(model: CompiledModel, members: Sequence[Sections]) -> set[str]:
    """Return the layers without weights that start every member, such as the inputs and a spectrogram."""
    shared, inputs = set[str](), list(map(get_inputs, members))
    for name, sources in inputs[0].items():
        node = model.graph.by_name.get(name)
        is_common = all(
            own_inputs.get(name) == sources and member[name].entries == members[0][name].entries
            for member, own_inputs in zip(members, inputs, strict=True)
        )
        is_fixed = node and not (node.weights or node.layer.takes_label or node.layer.given("dropout_rate"))
        if is_common and is_fixed and all(source.name in shared for source in sources):
            shared.add(name)
    return shared


def create_ensemble_sections(model: CompiledModel, members: Sequence[Sections]) -> Sections:
    """`model` is the first of `members`, whose settings and data sections the ensemble has."""
    first, head, loss = members[0], get_head_name(model), model.graph.labels[0]
    shared = _find_shared_layers(model, members)
    ensemble = {name: section.without() for name, section in first.items() if name in RESERVED}
    for index, member in enumerate(members):
        names = {
            name: name if name in shared else get_member_name(index, name) for name in get_layers(member)
        }
        for name, sources in get_inputs(member).items():
            if names[name] in ensemble or (name != head and name in (loss.name, loss.origin)):
                continue
            ensemble[names[name]] = replace(member[name].without(), name=names[name])
            if sources:
                renamed = (Connection(names[source.name], source.output) for source in sources)
                set_key(ensemble, names[name], "input_layers", ", ".join(map(str, renamed)))
        if _is_activation_in_loss(model, first) and loss.origin == head:
            del ensemble[names[head]].entries["activation"]
    ensemble |= create_loss_sections(model, first, "ensemble")
    set_key(
        ensemble,
        head,
        "input_layers",
        ", ".join(get_member_name(index, head) for index in range(len(members))),
    )
    return ensemble


def supports_ensembles(model: CompiledModel, sections: Sections) -> bool:
    """Whether the model has one loss whose input can be averaged, and only its own layers, trained from scratch."""
    graph, layers = model.graph, get_layers(sections)
    if len(graph.labels) != 1 or graph.outputs != graph.labels or not get_output_activation(graph.labels[0]):
        return False
    is_on_tokens = graph.text_stream and graph.labels[0].name in graph.text_stream.members
    if is_on_tokens or graph.pretrained or any(map(model.settings.given, _LAYER_SETTINGS)):
        return False
    if any(name not in graph.by_name or "shared_from" in section for name, section in layers.items()):
        return False
    try:
        pair = compile_sections(model.file.path, create_ensemble_sections(model, [sections, sections]))
    except InputError:
        return False
    return (
        pair.signature.inputs == model.signature.inputs and pair.graph.labels[0].head == graph.labels[0].head
    )
