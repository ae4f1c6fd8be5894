"""What to make of each column of a table: numbers, categories, dates, or nothing."""

import re
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from nntrainer_cli.data.cells import get_setting, map_settings
from nntrainer_cli.data.features.category import normalize_category
from nntrainer_cli.data.features.datetime import count_values
from nntrainer_cli.data.keys.table import split_count, split_setting
from nntrainer_cli.errors import InputError
from nntrainer_cli.scaffold.profiling.clocks import FoundClock
from nntrainer_cli.scaffold.profiling.column_names import is_code_name, is_id_name, is_quantity_name
from nntrainer_cli.scaffold.profiling.column_profile import ColumnMetadata
from nntrainer_cli.scaffold.profiling.sequence_profile import Sequenced
from nntrainer_cli.scaffold.profiling.spellings import ColumnSpellings
from nntrainer_cli.scaffold.profiling.table_profile import TableProfile
from nntrainer_cli.scaffold.profiling.time_columns import (
    find_numeric_date_order,
    has_date_name,
    profile_numeric_dates,
)
from nntrainer_cli.scaffold.template import Noted, few, listed

#: Up to this many categories all get an input. Among more, only those that recur do, up to the second number.
_CATEGORIES = (20, 5000)
#: A number gets up to so many bins, each of at least so many rows, and a wide table about so many in all.
_BINS, _ROWS_IN_BIN, _ALL_BINS = 24, 30, 1000
FREE_TEXT = "which is free text"
#: A number with a unit, a bound or separators, but no code such as `3A`.
_ADORNED_NUMBER = re.compile(
    r"(?!\d+[A-Za-z]$)[-+($€£¥<>\s]*\d[\d.,' \xa0]*\)?\s*(%|[$€£¥]|°?[^\W\d]{0,4}(/\w{1,3})?)"
)


def written_name(name: str) -> str:
    """As a list in a model file can hold it. The reader takes it for the same column."""
    return " ".join((name[:1] + re.sub('[,|"]', " ", name[1:])).split())


@dataclass
class Features:
    """`over_time`: the rows are a log, in which a column that only rises is a clock."""

    profile: TableProfile
    over_time: bool
    date_order: str | None
    numbers: list[str] = field(default_factory=list)
    categories: dict[str, int] = field(default_factory=dict)
    dates: dict[str, list[str]] = field(default_factory=dict)
    bins: dict[str, int] = field(default_factory=dict)
    names: list[str] = field(default_factory=list)
    flagged: list[str] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)
    #: Words among numbers, which are taken for missing cells.
    missing_values: list[str] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    #: The features and labels that are read as numbers, and those that need the key `exact_spelling`.
    quantities: list[str] = field(default_factory=list)
    exact_names: list[str] = field(default_factory=list)
    #: For the report: spellings of a label that are one class.
    merged_spellings: list[str] = field(default_factory=list)
    clock: FoundClock | None = None

    @property
    def width(self) -> int:
        dates = sum(map(count_values, self.dates.values()))
        one_hot = sum(self.categories.values()) + sum(self.bins.values())
        return len(self.numbers) + one_hot + dates + len(self.flagged)

    def add(self, metadata: ColumnMetadata, is_named: bool = False) -> None:
        """`is_named`: the user listed it in `features`, so its numbers are neither an ID nor a clock."""
        name = written_name(metadata.name)
        is_clock = bool(self.clock and self.clock.columns[0] is metadata)
        reason: str | None
        if metadata.distinct_count < (1 if metadata.present else 2):
            reason = "which is empty"
        elif metadata.distinct_count == 1 and not metadata.blank_count:
            reason = "which is constant"
        elif metadata.dates.count > 0.9 * metadata.present:
            reason = self._add_dates(name, metadata)
        elif ((is_clock and self.over_time) or has_date_name(metadata)) and (
            dates := profile_numeric_dates(metadata)
        ):
            self._require_date_order(name, metadata, find_numeric_date_order(metadata))
            reason = self._add_date_parts(name, metadata, dates)
        elif is_clock and self.over_time:
            self.kept.append(name)
            self.quantities.append(metadata.name)
            reason = "which is the clock"
        elif self.holds_numbers(metadata):
            reason = self._add_numbers(name, metadata, is_named)
        else:
            reason = self._add_categories(name, metadata)
        if reason:
            self.left_out[metadata.name] = reason + "; it is copied to the predictions" * (name in self.kept)
        else:
            self.use(name, metadata)

    def use(self, name: str, metadata: ColumnMetadata) -> None:
        metadata.require_decoded()
        self.names.append(name)
        has_gaps = metadata.missing_count >= min(10, 0.05 * self.profile.rows)
        if has_gaps and name not in self.categories and not self.over_time:
            self.flagged.append(name)

    def holds_numbers(self, metadata: ColumnMetadata) -> bool:
        """A few words among many numbers count as missing cells. A number that is badly written is an error."""
        if metadata.format_error:
            raise InputError(
                f"{metadata.format_error}, or --set 'train_set.ignore={written_name(metadata.name)}'"
            )
        if not metadata.texts:
            return bool(metadata.numbers.count)
        if metadata.numbers.count < 0.8 * metadata.present or metadata.distinct_count <= _CATEGORIES[0]:
            return False
        metadata.require_decoded()
        words = list(metadata.text_values)
        if 0 < len(words) <= 6 and not any(re.search(r'[\d,|"]', word) for word in words):
            self.missing_values += [word for word in words if word not in self.missing_values]
            return True
        is_mostly_numeric = metadata.numbers.count >= 0.95 * metadata.present
        if not is_mostly_numeric and not any(map(_ADORNED_NUMBER.fullmatch, words)):
            return False
        raise InputError(
            f"{metadata.first_text} is not a number, as the others are; correct it, or use "
            f"--set train_set.missing_values=TEXT or --set 'train_set.ignore={written_name(metadata.name)}'"
        )

    def add_quantity(self, metadata: ColumnMetadata) -> None:
        """Note that a feature or a label is read as numbers."""
        metadata.require_float32()
        self.quantities.append(metadata.name)

    def _add_numbers(self, name: str, metadata: ColumnMetadata, is_named: bool) -> str | None:
        numbers, profile = metadata.numbers, self.profile
        unique = not is_named and numbers.whole and metadata.is_unique and profile.rows > _CATEGORIES[0]
        counts_rows = numbers.high - numbers.low == profile.rows - 1 or set(numbers.steps) == {1}
        only_rises = not is_named and numbers.falls < profile.files + profile.groups - 1
        if self.over_time and metadata.distinct_count > 10 and only_rises:
            self.kept.append(name)
            return "which only rises, as a clock does"
        if unique and (is_id_name(metadata.name) or (counts_rows and not is_quantity_name(metadata.name))):
            self.kept.append(name)
            return "an ID"
        has_code_name = numbers.whole and metadata.distinct_count > 2 and is_code_name(name)
        is_named_id = is_named and metadata.is_unique
        if not is_named_id and (
            has_code_name or ColumnSpellings(metadata, profile).holds_codes(is_label=False)
        ):
            return self._add_categories(name, metadata)
        self.add_quantity(metadata)
        self.numbers.append(name)
        maximum = min(_BINS, profile.rows // _ROWS_IN_BIN, _ALL_BINS // len(profile.columns))
        if profile.keys.given("bins"):
            self.bins = dict(map(split_count, profile.keys.bins))
        elif not self.over_time and (count := min(maximum, metadata.distinct_count - 1)) > 1:
            self.bins[name] = count
        return None

    def _add_categories(self, name: str, metadata: ColumnMetadata) -> str | None:
        counts: Counter[str] = Counter()
        spellings = ColumnSpellings(metadata, self.profile)
        is_exact = spellings.needs_exact_categories()
        for text, count in spellings.counts.items():
            counts[normalize_category(text, False, "exact" if is_exact else "spelled")] += count
        width = len(counts)
        if width > _CATEGORIES[0] or width == self.profile.rows:
            recurring = [count for text, count in counts.items() if count > 1 and text]
            if metadata.words > 5 * metadata.present:
                return FREE_TEXT
            single_count = sum(count == 1 for text, count in counts.items() if text) * metadata.scale
            if self.profile.rows - counts[""] - single_count < 0.3 * metadata.present:
                if metadata.words > 3 * metadata.present:
                    return FREE_TEXT
                self.kept.append(name)
                return "an ID or a name"
            width = min(round(len(recurring) * metadata.scale) + ("" in counts), _CATEGORIES[1])
        self.categories[name] = width
        self.exact_names += [name] * is_exact
        return None

    def _add_dates(self, name: str, metadata: ColumnMetadata) -> str | None:
        if metadata.dates.count < metadata.present:
            cell = metadata.dates.first_invalid or metadata.first_text
            if metadata.numbers.count and not metadata.dates.first_invalid:
                cell = f"column '{metadata.name}': the number {metadata.numbers.low:.15g}"
            raise InputError(
                f"{cell} is not a date, or not one like the others; "
                f"correct it, or use --set 'train_set.ignore={name}'"
            )
        orders = metadata.dates.find_orders(metadata.sample)
        if self.date_order and metadata.dates.orders[self.date_order].count == metadata.present:
            orders = [self.date_order]
        elif cell := metadata.dates.find_ambiguous_cell(orders):
            part = "the year first or last" if "ymd" in orders else "the day or the month first"
            raise InputError(f"{cell} may have {part}; use --set train_set.date_order={', or '.join(orders)}")
        elif len(orders) < len(metadata.dates.orders):
            self._require_date_order(name, metadata, orders[0])
            self.date_order = orders[0] if len(orders) == 1 else None
        return self._add_date_parts(name, metadata, metadata.dates.orders[orders[0]])

    def _require_date_order(self, name: str, metadata: ColumnMetadata, order: str | None) -> None:
        """Set `date_order` to `order`, unless that is None. All columns share the key."""
        if order and self.date_order not in (None, order):
            raise InputError(
                f"column '{metadata.name}' has dates in the order {order}, but 'date_order' is "
                f"{self.date_order}; write all dates alike, or use --set 'train_set.ignore={name}'"
            )
        self.date_order = order or self.date_order

    def _add_date_parts(self, name: str, metadata: ColumnMetadata, dates: Sequenced) -> str | None:
        days, is_clock = dates.high - dates.low, bool(self.clock and metadata in self.clock.columns)
        step = self.clock.step_days if self.clock and is_clock else _get_step_days(dates)
        requested = {
            "trend": days >= 1 and not self.over_time,
            "year": days >= (540 if self.over_time else 360) and step < 360,
            "week": days >= 21 and step < 7,
            "day": not dates.whole and (days >= 3 or dates.high <= 1) and not (is_clock and step >= 1),
        }
        self.kept += [name] * self.over_time
        if not any(requested.values()):
            return "whose times span too little to learn a cycle from"
        self.dates[name] = [part for part in requested if requested[part]]
        return None

    def keys(self) -> dict[str, object]:
        """For [train_set]."""
        categories = listed(f"{name}:{count}" for name, count in self.categories.items())
        return {
            "features": listed(self.names),
            "categories": Noted(categories, "the commonest values, an input each"),
            "bins": Noted(
                listed(f"{name}:{count}" for name, count in self.bins.items()), "ranges, an input each"
            ),
            "balance_bins": bool(self.bins),
            "dates": listed(f"{name}:{'+'.join(parts)}" for name, parts in self.dates.items()),
            "date_order": self.date_order,
            "time": self.clock
            and Noted(listed(written_name(each.name) for each in self.clock.columns), "it orders the rows"),
            "time_step": self.clock and Noted(self.clock.step, "missing rows in a window are imputed"),
            "keep": Noted(listed(self.kept), "copied to the predictions"),
            "fill_missing": True,
            "flag_missing": listed(self.flagged),
            "normalize": True,
        } | self.get_cell_keys()

    def _find_settings(self, detected: Mapping[str, str], specs: Sequence[str]) -> list[str]:
        """Return `column:value` for each quantity that has a value in `detected`, and none in the user's `specs`."""
        given = map_settings(map(split_setting, specs))
        names = (name for name in self.quantities if name in detected and not get_setting(given, name))
        return [f"{written_name(name)}:{detected[name]}" for name in names]

    def get_cell_keys(self) -> dict[str, object]:
        """Return the keys that say how cells are written. They apply to labels too."""
        dialect, keys = self.profile.dialect, self.profile.keys
        thousands = (spec.removeprefix(":") for spec in keys.thousands)
        return {
            "decimal": "comma" * dialect.decimal_comma,
            "thousands": listed([*thousands, *self._find_settings(dialect.thousands, keys.thousands)]),
            "units": listed([*keys.units, *self._find_settings(dialect.units, keys.units)]),
            "exact_spelling": listed(dict.fromkeys([*keys.exact_spelling, *self.exact_names])),
            "missing_values": listed(dict.fromkeys([*dialect.missing_values, *self.missing_values])),
        }

    def decided(self) -> dict[str, str]:
        topics = {
            "numbers": self.numbers,
            "categories": [f"{name} ({count})" for name, count in self.categories.items()],
            "dates": [f"{name} ({', '.join(parts)})" for name, parts in self.dates.items()],
            "with gaps": self.flagged,
            "as missing": list(dict.fromkeys(self.missing_values)),
            "thousands": self._find_settings(self.profile.dialect.thousands, ()),
            "units": self._find_settings(self.profile.dialect.units, ()),
            "exact spelling": self.exact_names,
            "one class": self.merged_spellings,
        }
        decided = {topic: few(names) for topic, names in topics.items() if names}
        return decided | ({"clock": self.clock.describe()} if self.clock else {})


def _get_step_days(dates: Sequenced) -> float:
    """The usual days from one row to the next; 0 if the rows are in no order."""
    steps = [step for step in dates.steps if step > 0]
    return statistics.median(steps) if steps and dates.falls < 0.1 * dates.count else 0
