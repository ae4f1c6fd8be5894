"""Types that NNTrainer registers and that cannot run here."""

from typing import ClassVar

from nntrainer_cli.config.section import Section
from nntrainer_cli.graph.layer import Layer, register


class UnsupportedLayer(Layer):
    """A type that is known only so that its user gets the reason instead of a spelling hint."""

    reason: ClassVar[str]

    def __init__(self, section: Section) -> None:
        raise section.error("type", self.reason)


@register("time_dist")
class TimeDistributed(UnsupportedLayer):
    reason = "as a type it wraps nothing; write 'distribute = true' in the layer to apply to each row"


@register("backbone_nnstreamer")
class ExternalBackbone(UnsupportedLayer):
    reason = (
        "an NNStreamer model runs in its own runtime, outside the planned memory; "
        "convert it to TensorFlow Lite, or to ONNX for 'nntrainer import'"
    )
