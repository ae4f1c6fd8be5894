"""What the name of a column says about its values."""

import re

_ID = re.compile(r"(?i:(.*[\W_])?(id|uuid)|index|rownames?|row\W?(no|number)?|unnamed: 0)|.*[a-z](Id|ID)")
_CODE = re.compile(r"(?i)(.*[\W_])?(zip|(zip|post|postal)?\W?code)")
_QUANTITY_NAME = re.compile(
    r"(?i)(.*[\W_])?(year|yr|quarter|month|week|day|hour|time|period|age)s?([\W_].*)?"
)


def is_id_name(name: str) -> bool:
    return bool(_ID.fullmatch(name))


def is_code_name(name: str) -> bool:
    """Whether integers under `name` are categories."""
    return is_id_name(name) or bool(_CODE.fullmatch(name))


def is_quantity_name(name: str) -> bool:
    """Whether integers under `name` measure time, even if they are consecutive."""
    return bool(_QUANTITY_NAME.fullmatch(name))
