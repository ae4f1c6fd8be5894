"""The keys of a language model's data: the role of each column."""

from typing import Annotated, ClassVar

from nntrainer_cli.config.properties import choice, prop
from nntrainer_cli.config.values import ValueType
from nntrainer_cli.data.chat_messages import ROLES
from nntrainer_cli.data.keys.table import DialectKeys, split_setting
from nntrainer_cli.data.text_columns import STANDARD_NAMES


def _parse_role(text: str) -> str:
    name, role = split_setting(text)
    if not name:
        raise ValueError("expected each speaker with its role, as in customer:user")
    return f"{name.lower()}:{choice(*ROLES).parse(role)}"


class TextKeys(DialectKeys):
    """Only declarations. A column key that is absent stands for the standard names of its role."""

    format_keys: ClassVar[tuple[str, ...]] = (*STANDARD_NAMES, "roles", "apply_template", "ignore")

    messages: str | None = prop(None, doc="The column of chats, in OpenAI's form or ShareGPT's.")
    prompt: tuple[str, ...] = prop(
        (), doc="The columns of the prompt, such as `instruction, input`. A blank line joins their texts."
    )
    completion: str | None = prop(None, doc="The column of the answer to the prompt.")
    chosen: str | None = prop(None, doc="With `objective = dpo`, the column of the preferred answer.")
    rejected: str | None = prop(None, doc="With `objective = dpo`, the column of the other answer.")
    system: str | None = prop(None, doc="The column of the system message.")
    history: str | None = prop(None, doc="The column of earlier turns, as pairs of a prompt and its answer.")
    tools: str | None = prop(None, doc="The column of tool definitions.")
    text: str | None = prop(None, doc="The column of plain text, all of which is learned.")
    roles: tuple[Annotated[str, ValueType("speaker:role", _parse_role)], ...] = prop(
        (), doc="The roles of speakers with other names, as in `customer:user, agent:assistant`."
    )
    apply_template: bool = prop(
        True, doc="With `false`, a prompt that is a text is followed directly by its answer, as in TRL."
    )
    ignore: tuple[str, ...] = prop(
        (),
        doc="Keys to drop from each record and its messages, such as `id`. Any other key that is not read is an error.",
    )
