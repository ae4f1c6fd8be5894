"""Writes the tiny ONNX models in this directory, with random weights, by both of PyTorch's exporters.

It needs torch, transformers, onnx and onnxscript, which the tests do not. The files are from torch 2.13 and
transformers 5.27.

    python tests/interchange/onnx/exported/make.py
"""

from pathlib import Path

import onnx
import torch
import transformers
from torch import nn

SMALL = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 6}
TEXT = {"vocab_size": 20, "max_position_embeddings": 12, **SMALL}


class FirstOutput(nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


class Encoder(nn.Module):
    """PyTorch's own block, which puts the steps before the batch."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(20, 8)
        self.block = nn.TransformerEncoderLayer(8, 2, 6, batch_first=True, activation="gelu")

    def forward(self, input_ids):
        return [self.block(self.words(input_ids), src_key_padding_mask=input_ids == 0).mean(1)]


class JointProjection(nn.Module):
    """Causal attention with one matrix for queries, keys and values, and the GELU of GPT-2."""

    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(8, 24), nn.Linear(8, 8)

    def forward(self, x):
        q, k, v = self.qkv(x).reshape(*x.shape[:2], 3, 2, 4).permute(2, 0, 3, 1, 4).unbind(0)
        y = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return [transformers.activations.NewGELUActivation()(self.out(y.transpose(1, 2).flatten(2)))]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(8, 3, 2, batch_first=True, bidirectional=True)
        self.gru, self.out = nn.GRU(6, 3, batch_first=True), nn.Linear(9, 2)

    def forward(self, x):
        y, (h, _) = self.lstm(x)
        return [self.out(torch.cat([h[-2], h[-1], self.gru(y)[0][:, -1]], 1))]


class Decoder(nn.Module):
    """The ways in which segmentation networks enlarge an image."""

    def __init__(self):
        super().__init__()
        self.up = nn.ConvTranspose2d(3, 2, 3, stride=2, padding=1, output_padding=1)

    def forward(self, x):
        resize = nn.functional.interpolate
        y = resize(resize(self.up(x), scale_factor=2), size=x.shape[2:], mode="bilinear", align_corners=True)
        return [resize(y, scale_factor=2, mode="bilinear")]


def export(name, model, inputs, free, opsets=(18, 18)):
    """`opsets` are for the TorchScript exporter and for that of torch.export."""
    model = FirstOutput(model, list(inputs)).eval()
    for weight in model.parameters():
        weight.data.normal_(0, 0.4)
    for exporter, opset in zip(("script", "dynamo"), opsets, strict=False):
        path = Path(__file__).with_name(f"{name}_{exporter}.onnx")
        if exporter == "script":
            options = {"dynamo": False, "dynamic_axes": dict.fromkeys(inputs, free)}
        else:
            options = {"dynamic_shapes": ((free,) * len(inputs),), "external_data": False}
        torch.onnx.export(
            model, (*inputs.values(),), path, input_names=[*inputs], opset_version=opset, **options
        )
        proto = onnx.load(path)
        graph = proto.graph
        del graph.value_info[:]
        for part in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
            kept = [entry for entry in part.metadata_props if entry.key.endswith("name_scopes")]
            del part.metadata_props[:]  # the rest is Python's stack
            part.metadata_props.extend(kept)
        onnx.save(proto, path)


if __name__ == "__main__":
    torch.manual_seed(0)
    batch, both = {0: "batch"}, {0: "batch", 1: "steps"}
    ids, mask = torch.randint(2, 20, (2, 5)), torch.tensor([[1] * 5, [1, 1, 1, 0, 0]])
    text = {"input_ids": ids, "attention_mask": mask}
    bert = transformers.BertModel(transformers.BertConfig(**TEXT))
    export("bert", bert, text | {"token_type_ids": 0 * ids}, both, (14, 20))
    config = transformers.RobertaConfig(**TEXT, attn_implementation="eager")
    export("roberta", transformers.RobertaForSequenceClassification(config), text, both)
    vit = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=8, patch_size=4, **SMALL))
    export("vit", vit, {"pixel_values": torch.randn(2, 3, 8, 8)}, batch)
    export("encoder", Encoder(), {"input_ids": ids}, batch)
    export("joint", JointProjection(), {"x": torch.randn(2, 5, 8)}, batch)
    export("recurrent", Recurrent(), {"x": torch.randn(2, 5, 8)}, batch)
    export("decoder", Decoder(), {"x": torch.randn(2, 3, 4, 5)}, batch)
