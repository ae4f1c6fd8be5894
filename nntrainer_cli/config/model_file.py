"""A model file as a whole: inheritance, overrides, legacy keys, and which section is what."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from nntrainer_cli.config.ini import plain_name, read_ini
from nntrainer_cli.config.limits import MAX_NESTING
from nntrainer_cli.config.section import Entry, Section, SourceLocation
from nntrainer_cli.config.settings import ModelSettings
from nntrainer_cli.errors import InputError, suggest, warn

DATA_SECTIONS = {"train_set": "train", "valid_set": "valid", "test_set": "test"}
RESERVED = ("model", "optimizer", "learningratescheduler", "dataset", *DATA_SECTIONS)
_LEGACY_OPTIMIZER_KEYS = ("learning_rate", "decay_rate", "decay_steps", "beta1", "beta2", "epsilon")
_LEGACY_DATA_KEYS = {"traindata": "train", "validdata": "valid", "testdata": "test"}


@dataclass
class ModelFile:
    path: Path
    settings: ModelSettings
    optimizer: Section | None
    scheduler: Section | None
    data: dict[str, Section]  # by "train", "valid" and "test"
    layers: list[Section]  # with backbone sections not yet expanded


def read_model_file(
    path: Path, overrides: Mapping[str, str | None] | None = None, display_name: str = ""
) -> ModelFile:
    """`overrides` maps `SECTION.KEY` to a value that replaces the file's or is added to it; None removes the key.

    `display_name` replaces the `path` of a temporary file in messages.
    """
    return create_model_file(path, read_overridden_sections(path, overrides, display_name))


def read_overridden_sections(
    path: Path, overrides: Mapping[str, str | None] | None = None, display_name: str = ""
) -> dict[str, Section]:
    """Return the sections by their lower-case names, with repeated blocks and backbones not yet expanded."""
    sections = read_sections(path, display_name=display_name)
    written = sections["model"].without() if "model" in sections else None
    for target, text in (overrides or {}).items():
        _override(sections, SourceLocation(path, None, display_name), target, text)
    if written:
        _redirect_best_path(written, sections["model"])
    return sections


def create_model_file(path: Path, sections: Mapping[str, Section]) -> ModelFile:
    if "model" not in sections:
        raise InputError(f"{path}: a model file needs a [Model] section")
    model = sections["model"]
    settings = ModelSettings(model.without("optimizer", *_LEGACY_OPTIMIZER_KEYS))
    if settings.tensor_format == "NHWC":
        cause = "no effect, as in NNTrainer; set 'layout = NHWC' in the data sections"
        warn(settings.about("tensor_format", cause))
    if (settings.tensor_type or "FP32").upper() not in ("FP32", "FP32-FP32"):
        warn(settings.about("tensor_type", "no effect, as in NNTrainer; the key is 'model_tensor_type'"))
    layers = layer_sections(sections)
    if not layers:
        raise InputError("the model has no layer; add a section with a 'type' key", location=path)
    data = _legacy_data(sections["dataset"]) if "dataset" in sections else {}
    data |= {split_name: sections[name] for name, split_name in DATA_SECTIONS.items() if name in sections}
    optimizer = _optimizer(model, sections.get("optimizer"))
    return ModelFile(path, settings, optimizer, sections.get("learningratescheduler"), data, layers)


def layer_sections(sections: Mapping[str, Section]) -> list[Section]:
    layers = [section for name, section in sections.items() if name not in RESERVED]
    if any(section.text("type").lower() == "repeat" for section in layers):
        from nntrainer_cli.config.repeat import expand_repeats

        return expand_repeats(layers)
    return layers


def read_sections(path: Path, heirs: tuple[Path, ...] = (), display_name: str = "") -> dict[str, Section]:
    """The sections of a file, merged over those of the file that it `extends`."""
    own = read_ini(path, display_name)
    if "model" not in own or "extends" not in own["model"]:
        return own
    settings = ModelSettings(own["model"].only("extends"))
    assert settings.extends is not None
    chain = (*heirs, path)
    check_nesting(own["model"], "extends", settings.extends, chain)
    merged = read_sections(settings.extends, chain)
    own["model"].bases = (settings.extends, *(merged["model"].bases if "model" in merged else ()))
    for name, section in own.items():
        base = merged.get(name)
        if base is not None and not _changes_type(base, section):
            section.entries = base.entries | section.entries
            if name == "model":
                _redirect_best_path(base, section)
        merged[name] = section
    del merged["model"].entries["extends"]
    return merged


def get_best_path(save_path: Path) -> Path:
    """Return the file for the best weights of a run that was redirected to `save_path`: `NAME.best.EXT`."""
    return save_path.parent / f"{save_path.stem}.best{save_path.suffix}"


def _redirect_best_path(base: Section, derived: Section) -> None:
    """Move `save_best_path` along if `derived` changes only the `save_path` of `base`.

    Otherwise its run would overwrite the best weights of `base`, and its inference would load them.
    """
    best, last = derived.entries.get("save_best_path"), derived.entries.get("save_path")
    if not (best and last and last.text) or best != base.entries.get("save_best_path"):
        return
    old, new = (ModelSettings(section.only("save_path", "save_best_path")) for section in (base, derived))
    taken = [os.path.abspath(path) for path in (old.save_path, old.save_best_path) if path]
    if new.save_path and os.path.abspath(new.save_path) not in taken:
        derived.entries["save_best_path"] = Entry(str(get_best_path(Path(last.text))), last.location)


def _changes_type(base: Section, section: Section) -> bool:
    """A section of another type replaces the inherited one, whose keys would not fit it."""
    if section.name == "model" or "type" not in base or "type" not in section:
        return False
    return base.text("type").lower() != section.text("type").lower()


def check_nesting(section: Section, key: str, target: Path, chain: tuple[Path, ...]) -> None:
    """Reject a reference from the last file of `chain` that is missing, loops or nests too deep."""
    try:
        target.stat()
    except OSError as error:
        raise section.error(key, f"cannot read {target}: {error.strerror}") from None
    if any(target.samefile(file) for file in chain):
        raise section.error(key, f"the files form a cycle: {' -> '.join(map(str, (*chain, target)))}")
    if len(chain) > MAX_NESTING:
        raise section.error(key, f"files may nest at most {MAX_NESTING} deep")


def _override(sections: dict[str, Section], location: SourceLocation, target: str, text: str | None) -> None:
    path = location.display_name or location.file
    name, _, key = plain_name(target).rpartition(".")
    if not name or not key:
        raise InputError(f"cannot set '{target}': expected SECTION.KEY=VALUE, such as model.epochs=3")
    if (name, key) == ("model", "extends"):
        raise InputError("cannot set 'model.extends': write it in the model file")
    if name not in sections and name not in RESERVED and key not in ("type", "backbone"):
        raise InputError(
            f"cannot set '{target}': {path} has no [{name}]; {suggest(name, {*sections, *RESERVED})}"
        )
    if text is None:
        entries = sections[name].entries if name in sections else {}
        if entries.pop(key, None) is None:
            warn(f"unsetting '{target}' has no effect: {path} does not set it; {suggest(key, entries)}")
        return
    sections.setdefault(name, Section(name, location)).entries[key] = Entry(text.strip(), location)


def _optimizer(model: Section, optimizer: Section | None) -> Section | None:
    """The [Optimizer] section, or the one that the legacy keys of [Model] stand for."""
    legacy = model.only(*_LEGACY_OPTIMIZER_KEYS)
    if "optimizer" not in model:
        for key in legacy.entries:
            warn(model.about(key, "no effect in [Model], as in NNTrainer; move it to [Optimizer]"))
        return optimizer
    if optimizer is not None:
        raise model.error(
            "optimizer", f"there is also an [Optimizer] section, at {optimizer.location}; keep one"
        )
    legacy.entries["type"] = model.entries["optimizer"]
    return legacy


def _legacy_data(section: Section) -> dict[str, Section]:
    """The data sections that [DataSet] stands for."""
    known = (*_LEGACY_DATA_KEYS, "buffersize", "buffer_size", "labeldata", "type")
    for key in section.without(*known).entries:
        warn(section.about(key, f"no effect in [DataSet]; {suggest(key, known)}"))
    if "traindata" not in section:
        raise section.error(None, "needs the key 'TrainData' (path)")
    sets = {}
    for key, split_name in _LEGACY_DATA_KEYS.items():
        if key in section:
            sets[split_name] = Section(section.name, section.location, {"path": section.entries[key]})
            sets[split_name].set("type", "file")
            if buffer_size := section.entries.get("buffersize") or section.entries.get("buffer_size"):
                sets[split_name].entries["buffer_size"] = buffer_size
    return sets
