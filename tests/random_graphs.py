"""A Hypothesis strategy for valid models with branches, shared and frozen layers."""

from hypothesis import strategies as st

ACTIVATIONS = ["none", "relu", "relu", "tanh", "sigmoid", "gelu", "swish", "softmax", "elu"]
OPTIMIZERS = ["type = sgd", "type = sgd\nmomentum = 0.9", "type = adam", "type = adamw\nweight_decay = 0.01"]


@st.composite
def models(draw, max_layers=9):
    """Hidden tensors all have one shape, so that any layer can read any earlier one."""
    channels, height, width = draw(st.sampled_from([(1, 1, 7), (1, 5, 6), (3, 5, 4), (17, 4, 4)]))
    kinds = {
        "dense": f"type = fully_connected\nunit = {width}",
        "norm": "type = batch_normalization",
        "layer_norm": "type = layer_normalization\naxis = 3",
        "dropout": "type = dropout\ndropout_rate = 0.3",
        "conv": f"type = conv2d\nfilters = {channels}\nkernel_size = 3\npadding = same",
        "pool": "type = pooling2d\npooling = max\npool_size = 2\npadding = same",
        "add": "type = addition",
        "multiply": "type = multiply",
    }
    if channels == 1:
        kinds["lstm"] = f"type = lstm\nunit = {width}\nreturn_sequences = true"
        kinds["attention"] = "type = multi_head_attention"
    names, unread, owners = ["first"], {"first"}, {"dense": "first"}
    sections = [
        f"[in]\ntype = input\ninput_shape = {channels}:{height}:{width}",
        f"[first]\n{kinds['dense']}",
    ]
    for index in range(draw(st.integers(2, max_layers))):
        name, kind = f"layer{index}", draw(st.sampled_from(sorted(kinds)))
        count = {"add": 2, "multiply": 2, "attention": 3}.get(kind, 1)
        sources = [draw(st.sampled_from([names[-1], *reversed(names)])) for _ in range(count)]
        lines = [f"[{name}]", kinds[kind], f"input_layers = {', '.join(sources)}"]
        lines.append(f"activation = {draw(st.sampled_from(ACTIVATIONS))}")
        if kind in owners and kind in ("dense", "conv", "norm", "lstm") and draw(st.booleans()):
            lines.append(f"shared_from = {owners[kind]}")
        owners.setdefault(kind, name)
        lines += draw(st.sampled_from([[], [], [], ["trainable = false"], ["clip_grad_by_norm = 0.05"]]))
        sections.append("\n".join(lines))
        names.append(name)
        unread = (unread - set(sources)) | {name}
    head = [
        f"[Model]\nloss = {draw(st.sampled_from(['cross', 'mse']))}\nbatch_size = {draw(st.sampled_from([3, 1, 8]))}",
        f"[Optimizer]\n{draw(st.sampled_from(OPTIMIZERS))}\nlearning_rate = 0.01",
    ]
    tail = [
        f"[join]\ntype = addition\ninput_layers = {', '.join(sorted(unread))}\nflatten = true",
        "[out]\ntype = fully_connected\nunit = 3\nactivation = softmax",
    ]
    return "\n".join([*head, *sections, *tail]) + "\n"
