"""The rules by which a data section's keys yield to the preprocessing that came with the weights."""

from typing import TYPE_CHECKING, Any

from nntrainer_cli.data.keys.stored import Part
from nntrainer_cli.data.pixel_scale import COMMON_SCALES
from nntrainer_cli.data.preprocessing import Preprocessing, get_part, split_head_items
from nntrainer_cli.errors import InputError, warn

if TYPE_CHECKING:
    from nntrainer_cli.data.sections.section import DataSection


def _format_value(value: Any) -> str:
    """Return `value` as a model file would hold it."""
    items = value[:20] if isinstance(value, tuple) else [value]
    text = ", ".join(f"{item:.6g}" if isinstance(item, float) else str(item) for item in items)
    return text[:200] or "none"


def _differ_only_in_order(key: str, own: Any, stored: Any) -> bool:
    """Columns and classes are matched by name, so the stored order then holds."""
    if key in ("features", "label"):
        from nntrainer_cli.data.cells import column_key

        return sorted(map(column_key, own)) == sorted(map(column_key, stored))
    return key == "classes" and sorted(own) == sorted(stored)


def _keeps_own_value(section: DataSection, key: str, preprocessing: Preprocessing) -> bool:
    own, stored = getattr(section, key), preprocessing.keys[key]
    if own == stored or (key == "head_classes" and split_head_items(own) == split_head_items(stored)):
        return True
    if _differ_only_in_order(key, own, stored):
        return False
    if not section.is_training:
        return section.given(key)
    if key == "label" or get_part(key) == "files":
        return True
    if key in ("fit", "resize") and section.given(key) and not preprocessing.get_head():
        return True  # A new head learns from any framing.
    if key in ("window", "resize") and section.given(key):  # They depend on the shape of the model's input.
        warn(
            section.about(
                key, f"replaces the {key} that the weights were trained with, {_format_value(stored)}"
            )
        )
        return True
    if section.given(key) or (key == "scale" and not stored):
        description = f"{key} = {_format_value(stored)}" if stored else f"no {key}"
        warn_overruled(section, key, description, get_part(key), preprocessing.origin)
    return False


def inherit_keys(section: DataSection, stored: Preprocessing) -> None:
    """Set each preprocessing key of `section` to its value in `stored`, unless the section's own has precedence."""
    for key, value in stored.keys.items():
        if key in section.preprocessing_keys and not _keeps_own_value(section, key, stored):
            setattr(section, key, value)


def warn_overruled(section: DataSection, key: str, description: str, part: Part, origin: str) -> None:
    cause = f"{origin or 'the model'} was trained with {description}, which stays"
    warn(section.about(key, f"{cause}; to change it, train with 'refit = {part}'"))


def resolve_pixel_scale(
    section: DataSection, stored: Preprocessing, keys: tuple[str, ...] = ("scale", "mean", "std")
) -> Preprocessing:
    """Return `stored` with its `pixel_scale` as `scale`, `mean` and `std`, unless `section` sets one of `keys`."""
    pixel_scale = stored.get_input("image").get("pixel_scale")
    if pixel_scale is None or "scale" in stored.get_input("array") or any(map(section.given, keys)):
        return stored
    if isinstance(pixel_scale, str):
        names = " and ".join(f"'{key}'" for key in keys if key != "scale")
        raise InputError(
            f"{stored.origin}: the imported model does not state the scale of its pixels. Import it with "
            f"--pixel-scale 0..1, -1..1, 0..255 or imagenet, or set {names} in the data section: {COMMON_SCALES}"
        )
    return stored.update_input("array", {"scale": (1 / 255,), "mean": pixel_scale[0], "std": pixel_scale[1]})
