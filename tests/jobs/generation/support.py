"""A tiny model that takes tools, and a way to dictate its output."""

from nntrainer_cli.data.tokenizer import Tokenizer
from nntrainer_cli.jobs.sampling import Sampling
from tests.interchange.huggingface.decoders import tiny
from tests.interchange.huggingface.decoders.support import imported

PARAMETERS = {
    "type": "object",
    "properties": {"room": {"enum": ["hall", "küche"]}, "on": {"type": "boolean"}},
    "required": ["room", "on"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "light", "parameters": PARAMETERS}}]
CALL = {"name": "light", "arguments": {"room": "hall", "on": True}}
TOOL_TEMPLATE = "{% for t in tools or [] %}{{ t.function.name }} <tool_call>{% endfor %}" + tiny.TEMPLATE


def import_tool_model(directory):
    model = imported(directory, "llama3")
    model.with_name("chat_template.jinja").write_text(TOOL_TEMPLATE)
    return model


def dictate_output(monkeypatch, model, text):
    """Make every generation from `model` write `text`, and then its stop token."""
    token_ids = [*Tokenizer(model.parent, tiny.VOCABULARY).encode(text, starts=False), 0]
    monkeypatch.setattr(Sampling, "choose", lambda self, logits, earlier, seed, draw: token_ids[draw])


def follows_parameters(value):
    return value.keys() == {"room", "on"} and value["room"] in ("hall", "küche") and type(value["on"]) is bool
