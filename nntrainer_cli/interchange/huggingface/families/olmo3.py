"""OLMo 3: OLMo 2 with a window in three layers of four, and with scaled rotary positions in the fourth."""

from nntrainer_cli.interchange.huggingface.decoder import (
    SLIDING,
    read_periodic_layer_types,
)
from nntrainer_cli.interchange.huggingface.families.olmo2 import OLMO_DEFAULTS, build_olmo
from nntrainer_cli.interchange.huggingface.family import Config, Family, Sections
from nntrainer_cli.interchange.huggingface.rope import (
    read_rope_by_layer_type,
)


def _describe(config: Config) -> Sections:
    config.defaults |= OLMO_DEFAULTS | {"sliding_window": 4096}
    keys = read_rope_by_layer_type(config, 5e5, 5e5)
    keys[SLIDING]["window"] = config.get("sliding_window", int, "")
    return build_olmo(config, [keys[layer_type] for layer_type in read_periodic_layer_types(config, 4)])


FAMILY = Family("Olmo3ForCausalLM", _describe, "olmo2")
