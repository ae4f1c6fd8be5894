"""From layer sections to a list of nodes, with backbones pasted in."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import accumulate, pairwise
from pathlib import Path
from typing import TYPE_CHECKING

from nntrainer_cli.config.limits import MAX_LAYERS
from nntrainer_cli.config.model_file import check_nesting, layer_sections, read_sections
from nntrainer_cli.config.properties import Configurable, prop
from nntrainer_cli.config.section import Section
from nntrainer_cli.config.settings import ModelSettings
from nntrainer_cli.config.values import Connection, Dims, Name, parse_name
from nntrainer_cli.errors import InputError, suggest, warn
from nntrainer_cli.graph.layer import LAYERS
from nntrainer_cli.graph.node import LayerNode

if TYPE_CHECKING:
    from nntrainer_cli.graph.external import ExternalModel


class BackboneSettings(Configurable):
    """A section with a `backbone` key stands for the layers of another model file.

    Its name, as a connection, is the last of them. They keep their names, unless one is taken: then all
    become `section/name`. That form is always accepted.

    With a `.tflite` file, it is one frozen layer with the keys that all layers have, and none of those below. So is a
    section with `type = backbone_tflite` that names the file as `model_path`.
    """

    backbone: Path = prop(
        doc="Include the layers of this `.ini` file, whose reserved sections are skipped, or of this `.tflite` file."
    )
    weights: Path | None = prop(None, doc="Load the initial weights of the backbone from this file.")
    keep_apart: bool = prop(
        False,
        doc="Omit the frozen weights from saved files, as `weights` in [Model] does. Under a memory budget, "
        "they are read from their own file.",
    )
    trainable: bool = prop(True, doc="Override `trainable` for every layer of the backbone.")
    freeze: tuple[str, ...] = prop(
        (), doc="Freeze the backbone's layers whose names match these patterns (`*`, `?`)."
    )
    unfreeze: tuple[str, ...] = prop(
        (),
        doc="Train the backbone's layers whose names match these patterns, even if they are otherwise frozen.",
    )
    input_layers: tuple[Connection, ...] = prop(
        (), doc="Read these layers instead of the backbone's own inputs."
    )
    input_shape: Dims | None = prop(None, doc="Make the backbone's first layer a model input of this shape.")
    input_layer: Name | None = prop(None, aliases=("inputlayer",), doc="Drop the layers before this one.")
    output_layer: Name | None = prop(
        None, aliases=("outputlayer",), doc="Keep only this layer and those that it depends on."
    )


@dataclass(eq=False)
class _WrittenNode(LayerNode):
    #: The backbone sections that it came through, outermost first, and its own section.
    trail: tuple[str, ...] = ()
    #: Whether a backbone section has just given it its inputs, which then name layers of the file around it.
    outer_inputs: bool = False


@dataclass
class Pretrained:
    """A backbone that brings a weight file."""

    settings: BackboneSettings
    path: Path
    weights: Path
    #: The nodes that were kept, by the names that they have in the backbone's own file.
    nodes: dict[str, LayerNode]
    #: By the same names: what each node's weights are filed under in the weight file.
    scopes: dict[str, str]
    #: The first node, if the file leaves its input to the model around it.
    open_entry: LayerNode | None
    #: What its file was converted to, if that is a model of another format and no weight file.
    external: ExternalModel | None = None


def whole_model(path: Path, settings: ModelSettings, nodes: Sequence[LayerNode]) -> Pretrained:
    """With `weights` in [Model], the model is its own backbone."""
    assert settings.weights is not None
    section = settings.section.only("weights")
    section.set("backbone", path.name)
    section.set("keep_apart", "true")
    scopes = {node.name: node.scope for node in nodes}
    return Pretrained(
        BackboneSettings(section), path, settings.weights, {n.name: n for n in nodes}, scopes, None
    )


@dataclass
class _File:
    """The nodes of one model file, in order, and the other names by which that file may call them."""

    nodes: list[_WrittenNode] = field(default_factory=list)
    aliases: dict[str, _WrittenNode] = field(default_factory=dict)

    def names(self) -> dict[str, _WrittenNode]:
        return self.aliases | {node.name: node for node in self.nodes}

    def resolve(self) -> None:
        """Replace aliases by the names of nodes."""
        actual = {alias: node.name for alias, node in self.names().items()}
        for node in self.nodes:
            node.inputs = [Connection(actual.get(name, name), output) for name, output in node.inputs]
            node.scope = actual.get(node.scope, node.scope)
            node.outer_inputs = False


#: Converts a backbone in another format to layers. It is injected, because the converters depend on this package.
type ExternalReader = Callable[[Path], ExternalModel]


class NodeReader:
    def __init__(self, top: Path, read_external: ExternalReader | None) -> None:
        self.top = top
        self._read_external = read_external
        self.pretrained: list[Pretrained] = []  # inner backbones first
        self.backbone_files: list[Path] = []  # with those that they extend
        self._sections: dict[Path, list[Section]] = {}
        self._settings: dict[int, BackboneSettings] = {}  # by the `id` of the section
        self._external: dict[Path, ExternalModel] = {}
        self._layer_counts: dict[Path, int] = {}
        #: Every layer read so far, by the name that NNTrainer gives it: a clash gets a running number.
        self._numbered: dict[str, _WrittenNode] = {}
        self._clashes = 0

    def read(self, sections: list[Section]) -> list[LayerNode]:
        """Nodes in file order, each but the first with its default input filled in."""
        self._count_layers(sections, (self.top,))
        file = self._file(sections, (self.top,))
        kept = set(file.nodes)
        file.aliases = {name: node for name, node in self._numbered.items() if node in kept}
        file.resolve()
        _warn_of_unread_input(file.nodes)
        return list(file.nodes)

    def _count_layers(self, sections: list[Section], chain: tuple[Path, ...]) -> int:
        """Each file is counted once, so too many layers are rejected before any is made."""
        count = 0
        for section in sections:
            if _external_key(section):
                count += len(self._open_external(section, chain)[1].sections) + 2
            elif "backbone" in section:
                path = self._open(section, chain)[1]
                if path not in self._layer_counts:
                    self._layer_counts[path] = self._count_layers(self._sections[path], (*chain, path))
                count += self._layer_counts[path]
            else:
                count += 1
            if count > MAX_LAYERS:
                raise section.error(None, f"a model may have at most {MAX_LAYERS} layers")
        return count

    def _file(self, sections: list[Section], chain: tuple[Path, ...]) -> _File:
        file = _File()
        taken = {section.name for section in sections if "backbone" not in section or _external_key(section)}
        backbones = {section.name for section in sections} - taken
        for section in sections:
            try:
                parse_name(section.name)
            except ValueError as error:
                raise section.error(None, f"is not a valid layer name: {error}") from None
            if _external_key(section):
                added = self._paste_external(
                    section, chain, taken, is_first=len(chain) == 1 and not file.nodes
                )
            elif "backbone" in section:
                added = self._paste(section, chain, taken, backbones)
            else:
                added = _File([self._node(section)])
            first = added.nodes[0]
            if file.nodes and _lacks_input(first):
                first.inputs = [Connection(file.nodes[-1].name)]
            file.nodes += added.nodes
            file.aliases |= added.aliases
        file.resolve()
        return file

    def _node(self, section: Section) -> _WrittenNode:
        layer = LAYERS.create(section)
        if layer.engine == "qnn":
            raise layer.error("engine", "the qnn engine is not supported; use cpu or gpu")
        name = section.name
        node = _WrittenNode(name, layer, list(layer.input_layers), layer.shared_from or name, trail=(name,))
        node.quantization = layer.quantization
        if layer.input_shape and not layer.input_layers:
            if len(layer.input_shape) > 1:
                raise layer.error("input_shape", "a model input has one shape; join its sizes with ':'")
            node.model_input_dims = layer.input_shape[0]
        while name in self._numbered:
            name, self._clashes = f"{section.name}{self._clashes}", self._clashes + 1
        self._numbered[name] = node
        return node

    def _find(self, section: Section, key: str, path: Path, chain: tuple[Path, ...]) -> Path:
        """NNTrainer looks beside the top-level file, also from a nested backbone."""
        beside_top = self.top.resolve().parent / section.text(key)
        if len(chain) > 1 and beside_top.is_file() and not any(map(beside_top.samefile, chain)):
            path = beside_top
        check_nesting(section, key, path, chain)
        return path

    def _open_external(
        self, section: Section, chain: tuple[Path, ...]
    ) -> tuple[BackboneSettings, ExternalModel]:
        key = _external_key(section)
        if key not in section:
            raise section.error(None, "needs the key 'model_path', a .tflite file")
        settings = BackboneSettings(
            Section(section.name, section.location, {"backbone": section.entries[key]})
        )
        path = settings.backbone = self._find(section, key, settings.backbone, chain)
        if path not in self._external:
            if self._read_external is None:
                raise section.error(key, "this model was compiled without a converter for .tflite backbones")
            try:
                self._external[path] = self._read_external(path)
            except InputError as error:
                raise section.error(key, error.format_message(with_location=error.location != path)) from None
        return settings, self._external[path]

    def _paste_external(
        self, section: Section, chain: tuple[Path, ...], taken: set[str], is_first: bool
    ) -> _File:
        from nntrainer_cli.graph.external import external_sections

        settings, model = self._open_external(section, chain)
        *inner, end = map(self._node, external_sections(section, model, is_first))
        for node in inner:
            if node.name in taken:
                raise section.error(None, f"its layer would be named '{node.name}', as another layer is")
            node.trail, node.is_external = (section.name, node.name.partition("/")[2]), True
        inner[0].origin = section.name
        own: dict[str, LayerNode] = {node.name.removeprefix(f"{section.name}/"): node for node in inner}
        path = settings.backbone
        self.pretrained.append(Pretrained(settings, path, path, own, {}, None, model))
        return _File([*inner, end])

    def _open(self, section: Section, chain: tuple[Path, ...]) -> tuple[BackboneSettings, Path]:
        """A backbone section's settings, and its file, which is then in `_sections`."""
        settings = self._settings[id(section)] = self._settings.get(id(section)) or _settings(section)
        path = self._find(section, "backbone", settings.backbone, chain)
        if path not in self._sections:
            sections = read_sections(path)
            self.backbone_files += [path, *(sections["model"].bases if "model" in sections else ())]
            self._sections[path] = layer_sections(sections)
        if not self._sections[path]:
            raise section.error("backbone", "the file has no layer")
        return settings, path

    def _paste(
        self, section: Section, chain: tuple[Path, ...], taken: set[str], backbones: set[str]
    ) -> _File:
        settings, path = self._open(section, chain)
        whole = self._file(self._sections[path], (*chain, path))
        open_entry = whole.nodes[0] if _lacks_input(whole.nodes[0]) else None
        nodes = _cut(whole, settings)
        if settings.keep_apart and not settings.weights:
            raise settings.error("keep_apart", "needs the key 'weights'")
        if settings.weights:
            own: dict[str, LayerNode] = {node.name: node for node in nodes}
            scopes = {node.name: node.scope for node in nodes}
            self.pretrained.append(Pretrained(settings, path, settings.weights, own, scopes, open_entry))
        _unshare_survivors(whole.nodes, nodes)
        _connect(nodes, settings)
        _set_trainable(nodes, settings)
        kept = set(nodes)
        aliases = {f"{section.name}/{name}": node for name, node in whole.names().items() if node in kept}
        # Names of the form `section/name` are kept free for that section's own layers.
        if any(n.name in taken or ("/" in n.name and n.name.partition("/")[0] in backbones) for n in nodes):
            _prefix(nodes, f"{section.name}/")
        for node in nodes:
            if node.name in taken:
                raise section.error(None, f"its layer would be named '{node.name}', as another layer is")
            node.trail = (section.name, *node.trail)
        taken.update(node.name for node in nodes)
        return _File(nodes, aliases | {section.name: nodes[-1]})


def _lacks_input(node: LayerNode) -> bool:
    return not node.inputs and node.model_input_dims is None and node.layer.arity[1] > 0


def _external_key(section: Section) -> str:
    """The key that names a TensorFlow Lite model, if the section stands for one."""
    if "backbone" in section:
        return "backbone" * section.text("backbone").lower().endswith(".tflite")
    return "model_path" * (section.text("type").lower() == "backbone_tflite")


def _settings(section: Section) -> BackboneSettings:
    """NNTrainer passes over keys that it does not know here, so they are warned of and not rejected."""
    if not section.text("backbone").lower().endswith(".ini"):
        raise section.error(
            "backbone",
            "expected an .ini or a .tflite file. 'nntrainer import' makes an .ini file of an ONNX model",
        )
    properties = BackboneSettings.properties()
    known = [name for key, declared in properties.items() for name in (key, *declared.aliases)]
    if unknown := list(section.without("type", *known).entries):
        key, others = unknown[0], f", nor has {', '.join(unknown[1:])}" * (len(unknown) > 1)
        warn(section.about(key, f"has no effect on a backbone{others}; {suggest(key, properties)}"))
    return BackboneSettings(section.only(*known))


def _cut(file: _File, settings: BackboneSettings) -> list[_WrittenNode]:
    nodes, names = file.nodes, file.names()

    def find(key: str, name: str | None) -> _WrittenNode | None:
        if name is not None and name not in names:
            message = f"the backbone has no such layer; {suggest(name, names)}"
            if key in settings.section:
                raise settings.error(key, message)
            warn(settings.about(key, f"has no effect, as in NNTrainer: {message}"))  # the older spelling
        return names.get(name or "")

    first, last = find("input_layer", settings.input_layer), find("output_layer", settings.output_layer)
    if first and first.name != settings.input_layer and first.trail[0] == settings.input_layer:
        # It names a whole inner backbone.
        first = next(node for node in nodes if node.trail[0] == settings.input_layer)
    if first:
        nodes, first.inputs = nodes[nodes.index(first) :], []
    if last:
        if last not in nodes:
            raise settings.error("output_layer", f"comes before the first layer kept, '{nodes[0].name}'")
        needed, waiting = {last}, [last]
        while waiting:
            sources = {names[name] for name, _ in waiting.pop().inputs if name in names} - needed
            needed |= sources
            waiting += sources
        nodes = [*(node for node in nodes if node in needed and node is not last), last]
    dropped = {node.name for node in file.nodes} - {node.name for node in nodes}
    for node in nodes:
        for name in (name for name, _ in node.inputs if name in dropped):
            raise settings.error("input_layer", f"drops '{name}', which '{node.name}' reads; cut elsewhere")
    return nodes


def _unshare_survivors(whole: Sequence[LayerNode], kept: Sequence[LayerNode]) -> None:
    """A layer that shared its weights only with layers that were cut away now has them to itself."""
    before, after = (Counter(node.scope for node in nodes) for nodes in (whole, kept))
    for node in kept:
        if after[node.scope] == 1 < before[node.scope]:
            node.scope = node.name


def _connect(nodes: list[_WrittenNode], settings: BackboneSettings) -> None:
    entries = [node for node in nodes if not node.inputs and node.layer.arity[1]]
    for key in ("input_layers", "input_shape"):
        if settings.given(key) and not entries:
            warn(settings.about(key, "has no effect: every layer of the backbone names its own inputs"))
    if settings.input_layers and entries:
        if len(entries) not in (1, len(settings.input_layers)):
            names = ", ".join(node.name for node in entries)
            raise settings.error("input_layers", f"expected one for each of the backbone's inputs: {names}")
        for index, node in enumerate(entries):
            node.inputs = [*settings.input_layers] if len(entries) == 1 else [settings.input_layers[index]]
            node.model_input_dims, node.layer.input_shape, node.outer_inputs = None, (), True
        if settings.input_shape:
            entries[0].layer.input_shape = (settings.input_shape,)
    elif settings.input_shape and entries:
        entries[0].model_input_dims = settings.input_shape


def _warn_of_unread_input(nodes: Sequence[_WrittenNode]) -> None:
    read = {source.name for node in nodes for source in node.inputs}
    for before, node in pairwise(nodes):
        is_backbone_input = node.model_input_dims and len(node.trail) > 1
        if is_backbone_input and before.type == "input" and before.name not in read:
            cause = f"nothing reads this input: the backbone [{node.trail[0]}] has one of its own"
            hint = f"To connect them, set 'input_layers = {before.name}' there"
            warn(before.layer.about(None, f"{cause}. {hint}"))


def _set_trainable(nodes: Sequence[LayerNode], settings: BackboneSettings) -> None:
    own = [node for node in nodes if not node.is_external]
    if not settings.given("trainable") and not settings.freeze and any(not n.layer.trainable for n in own):
        cause = "its frozen layers are trained, as in NNTrainer; name them in 'freeze'"
        warn(settings.about("backbone", cause))
    for node in own:
        node.layer.trainable = settings.trainable
    freeze_by_name(nodes, settings, settings.freeze, settings.unfreeze)


def answers_to(node: LayerNode, pattern: str) -> bool:
    """By its name, as `section/name`, or as part of a backbone section."""
    trail = node.trail if isinstance(node, _WrittenNode) else ()
    names = (node.name, *accumulate(trail, lambda outer, inner: f"{outer}/{inner}"))
    return any(fnmatchcase(name, pattern) for name in names)


def freeze_by_name(
    nodes: Sequence[LayerNode], owner: Configurable, freeze: Iterable[str], unfreeze: Iterable[str]
) -> None:
    for key, patterns in (("freeze", freeze), ("unfreeze", unfreeze)):
        for pattern in map(str.lower, patterns):
            matched = [node for node in nodes if answers_to(node, pattern)]
            if not matched:
                names = [node.name for node in nodes]
                raise owner.error(key, f"'{pattern}' matches no layer; {suggest(pattern, names)}")
            if key == "unfreeze" and any(node.is_external for node in matched):
                raise owner.error(
                    key,
                    f"'{pattern}' matches layers of a .tflite file; to train those, 'nntrainer import' it",
                )
            for node in matched:
                node.layer.trainable = key == "unfreeze"


def _prefix(nodes: Sequence[_WrittenNode], prefix: str) -> None:
    """Rename the nodes and what refers to them. A name that is not theirs is one of the file around them."""
    inner = {node.name for node in nodes}
    sharers = Counter(node.scope for node in nodes)
    for node in nodes:
        if node.scope in inner or sharers[node.scope] > 1:
            node.scope = prefix + node.scope
        node.name = prefix + node.name
        if not node.outer_inputs:
            node.inputs = [
                Connection(prefix + name if name in inner else name, output) for name, output in node.inputs
            ]
