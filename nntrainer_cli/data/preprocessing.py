"""The fitted state of a model's features and tasks. Training fits it once, and the weights store it.

It has a state for each type of input feature, one for each head, and one for the source, as the record in weight
files of version 2 has. `data/keys` declares their fields. Flat keys are only its spelling in a data section, and in
weight files of version 1, checkpoints, ONNX metadata and `Model.preprocessing`.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from nntrainer_cli.data.keys import FIELDS
from nntrainer_cli.data.keys.stored import Part, StoredField
from nntrainer_cli.errors import InputError

#: JSON values by field name, with tuples for lists. An absent field is not fitted yet; an empty value is.
type State = Mapping[str, Any]
#: The parts that the weights of the first layers depend on, and those that the weights of the last do.
INPUT_PARTS: frozenset[Part] = frozenset({"columns", "statistics"})
OUTPUT_PARTS: frozenset[Part] = frozenset({"classes"})
#: The name under which the first head is stored, so that its state survives renaming and use as a backbone.
FIRST_HEAD = ""
#: The types of input feature. The inputs of one type share a state, as they share their keys.
_INPUT_TYPES = tuple(
    dict.fromkeys(f.state for f in FIELDS.values() if f.state not in ("head", "later_heads", "source"))
)
#: The flat keys whose items are `HEAD:VALUE`, each with its field in the state of a head after the first.
_HEAD_LISTS = {"head_classes": "classes", "head_labels": "columns"}
CALIBRATION_KEYS = ("calibration_scale", "calibration_offsets", "calibration_floor")
#: The flat keys that a task fills in during training, so that they change without a change of the data.
TRAINED_KEYS = ("multi_label", "threshold", "class_thresholds", *CALIBRATION_KEYS)
_RECORD_KEYS = {"input_features", "heads", "source"}


def _find_field(key: str) -> StoredField | None:
    """Return None for a field that a task has added."""
    return FIELDS.get("head_labels" if key == "columns" else key)


def get_part(key: str) -> Part:
    return declared.part if (declared := _find_field(key)) else "classes"


def split_head_items(items: Collection[str]) -> dict[str, tuple[str, ...]]:
    """Group items such as `size:small` by the head before their colon."""
    values: dict[str, list[str]] = {}
    for head, _, value in (item.partition(":") for item in items):
        values.setdefault(head.strip().lower(), []).append(value.strip())
    return {head: tuple(own) for head, own in values.items()}


def _freeze(value: Any) -> Any:
    return tuple(map(_freeze, value)) if isinstance(value, list) else value


def _select(values: State, state: str | None = None) -> dict[str, Any]:
    """Return the fitted `values` that are declared for `state`, or for any state."""
    keys = (key for key, declared in FIELDS.items() if state in (None, declared.state))
    return {key: values[key] for key in keys if values.get(key) is not None}


def _drop_empty(state: State) -> dict[str, Any]:
    """Return the fields that have an effect, with a list for each outer tuple."""
    items = ((key, value) for key, value in state.items() if value is not False and value not in ((), ""))
    return {key: list(value) if isinstance(value, tuple) else value for key, value in items}


def _merge(states: Mapping[str, State], defaults: Mapping[str, State]) -> dict[str, State]:
    return {name: {**defaults.get(name, {}), **states.get(name, {})} for name in {**defaults, **states}}


def _parse_state(values: Any, origin: str, is_head: bool = False) -> dict[str, Any]:
    """Validate the declared fields of a state from a file."""
    corrupt = f"{origin}: the stored preprocessing is corrupt"
    if not isinstance(values, dict):
        raise InputError(f"{corrupt}: expected a JSON object")
    for key, value in values.items():
        is_flag = is_head and key == "multi_label"  # a head's own field, and not the flat list of heads
        if (declared := _find_field(key)) and not (value is True if is_flag else declared.accepts(value)):
            raise InputError(f"{corrupt}: {key} = {value!r:.100}")
    return {key: _freeze(value) for key, value in values.items() if is_head or key in FIELDS}


@dataclass(frozen=True)
class Preprocessing:
    """The states of a model's input features, heads and source."""

    #: By feature type.
    inputs: Mapping[str, State] = field(default_factory=dict)
    #: By head name. See `FIRST_HEAD`.
    heads: Mapping[str, State] = field(default_factory=dict)
    source: State = field(default_factory=dict)
    #: The parts that trained weights depend on, and that their file does not hold.
    lost: frozenset[Part] = frozenset()
    #: The weight file, for messages.
    origin: str = ""

    def get_input(self, feature_type: str) -> State:
        return self.inputs.get(feature_type, {})

    def get_head(self, index: int = 0, name: str = FIRST_HEAD) -> State:
        """Return the state of the head with this index and name."""
        named = self.heads.get(name, {})
        return named if index else {**named, **self.heads.get(FIRST_HEAD, {})}

    def update_input(self, feature_type: str, state: State) -> Preprocessing:
        return replace(self, inputs=_merge({feature_type: state}, self.inputs))

    def update_head(self, name: str, state: State) -> Preprocessing:
        return replace(self, heads=_merge({name: state}, self.heads))

    def merge(self, defaults: Preprocessing) -> Preprocessing:
        """Return these states, with the fields of `defaults` that they lack."""
        return Preprocessing(
            _merge(self.inputs, defaults.inputs),
            _merge(self.heads, defaults.heads),
            {**defaults.source, **self.source},
            origin=self.origin or defaults.origin,
        )

    def drop_parts(self, parts: Collection[Part]) -> Preprocessing:
        """Return these states with `parts` left to be fitted."""

        def drop_fields(state: State) -> State:
            return {key: value for key, value in state.items() if get_part(key) not in parts}

        return Preprocessing(
            {name: drop_fields(state) for name, state in self.inputs.items()},
            {name: drop_fields(state) for name, state in self.heads.items()},
            drop_fields(self.source),
            self.lost.difference(parts),
            self.origin,
        )

    # The flat keys

    @staticmethod
    def from_keys(keys: State, origin: str = "") -> Preprocessing:
        """Distribute flat keys over the states. A key whose value is None is not fitted."""
        heads = {FIRST_HEAD: _select(keys, "head")}
        for key, head_field in _HEAD_LISTS.items():
            for head, values in split_head_items(keys.get(key) or ()).items():
                heads.setdefault(head, {})[head_field] = values
        for head in keys.get("multi_label") or ():
            heads.setdefault(head, {})["multi_label"] = True
        inputs = {name: _select(keys, name) for name in _INPUT_TYPES}
        return Preprocessing(inputs, heads, _select(keys, "source"), origin=origin)

    @staticmethod
    def parse_keys(keys: Any, origin: str) -> Preprocessing:
        """Validate flat keys from a file."""
        return Preprocessing.from_keys(_parse_state(keys, origin), origin)

    @cached_property
    def keys(self) -> State:
        """Every fitted key, including the empty ones."""
        keys = {key: value for state in self.inputs.values() for key, value in state.items()}
        keys |= _select(self.get_head(), "head")
        named = {head: state for head, state in self.heads.items() if head != FIRST_HEAD}
        for key, head_field in _HEAD_LISTS.items():
            items = tuple(f"{head}:{item}" for head in named for item in named[head].get(head_field, ()))
            keys[key] = items or None
        keys["multi_label"] = tuple(head for head in named if named[head].get("multi_label")) or None
        return _select({**keys, **self.source})

    def to_keys(self) -> dict[str, Any]:
        """Return the keys that have an effect, for JSON. The result is empty only if nothing is fitted."""
        keys = _drop_empty(self._drop_superseded(self.keys))
        return keys or ({"scale": []} if "scale" in self.keys else {})

    def _drop_superseded(self, state: State) -> State:
        has_scale = "scale" in self.keys
        return {key: value for key, value in state.items() if not (has_scale and key == "pixel_scale")}

    # The record

    def to_record(self) -> dict[str, Any]:
        """Return the `preprocessing` of a weight record of version 2. It is empty only if nothing is fitted."""
        inputs = {name: _drop_empty(self._drop_superseded(state)) for name, state in self.inputs.items()}
        record = {
            "input_features": {name: state for name, state in inputs.items() if state},
            "heads": list(self._get_head_records()),
            "source": _drop_empty(self.source),
        }
        return record if "scale" in self.keys or any(record.values()) else {}

    def _get_head_records(self) -> Iterator[dict[str, Any]]:
        """The first head comes first, with `classes` if any head has them: exported C compares the first match."""
        heads = {name: _drop_empty(state) for name, state in {FIRST_HEAD: {}, **self.heads}.items()}
        if "head_classes" in self.keys:
            heads[FIRST_HEAD].setdefault("classes", [])
        return ({"head": name, **state} for name, state in heads.items() if state)

    @staticmethod
    def from_record(record: Any, origin: str) -> Preprocessing:
        """Read the `preprocessing` of trained weights: a record of version 2, flat keys of version 1, or None."""
        is_version_2 = isinstance(record, dict) and record.keys() == _RECORD_KEYS
        if is_version_2:
            stored = Preprocessing._parse_record(record, origin)
        else:
            stored = Preprocessing.parse_keys({} if record is None else record, origin)
        if stored.keys.keys() == {"pixel_scale"} or not (stored.keys or is_version_2):
            return replace(stored, lost=INPUT_PARTS | OUTPUT_PARTS)
        # A record omits the steps that training did not apply.
        omitted = dict.fromkeys(("scale", "mean", "std"), ()) | {
            "resize": () if "fit" in stored.keys else None,
            "group": "" if stored.keys.get("features") else None,
        }
        return stored.merge(Preprocessing.from_keys(omitted))

    @staticmethod
    def _parse_record(record: State, origin: str) -> Preprocessing:
        inputs, entries = record["input_features"], record["heads"]
        has_heads = isinstance(entries, list | tuple) and all(
            isinstance(entry, dict) and isinstance(entry.get("head"), str) for entry in entries
        )
        if not (isinstance(inputs, dict) and has_heads):
            raise InputError(
                f"{origin}: the stored preprocessing is corrupt: expected input features and heads"
            )
        heads = {}
        for entry in entries:
            state = _parse_state(entry, origin, is_head=True)
            heads[entry["head"]] = {
                key: value for key, value in state.items() if key != "head" and value != ()
            }
        return Preprocessing(
            {name: _select(_parse_state(inputs.get(name, {}), origin), name) for name in _INPUT_TYPES},
            heads,
            _select(_parse_state(record["source"], origin), "source"),
            origin=origin,
        )
