"""The built-in layers, a file per family. `LAYERS` imports a file when a model uses one of its types."""

from nntrainer_cli.graph.layer import LAYERS

#: The types that each module registers. Any other type imports the modules in order until one has registered it.
_TYPES_BY_MODULE = {
    "activation": "activation log_softmax dropout",
    "anomaly": "reconstruction_error",
    "arithmetic": "addition add subtract multiply divide matmul pow sqrt sin cos tan negative scale cast "
    "reduce_sum reduce_mean",
    "attention": "attention multi_head_attention mol_attention positional_encoding",
    "audio": "log_mel",
    "batch_norm": "batch_normalization",
    "convolution": "conv2d conv1d conv2dtranspose pooling2d",
    "decoder": "causal_attention",
    "dense": "fully_connected linear",
    "detection": "detection",
    "embedding": "embedding gather",
    "encoder": "text_input self_attention token_pooling layer_scale",
    "ensemble": "ensemble",
    "experts": "expert_router expert_gate_up expert_down",
    "forecast": "linear_forecast quantile_forecast",
    "image": "upsample2d channel_shuffle",
    "knn": "centroid_knn",
    "layer_norm": "layer_normalization rms_normalization",
    "loss": "mse mae cross_sigmoid cross_softmax cross_token cross_pixel kld constant_derivative",
    "members": "member_scale member_mean",
    "preprocess": "preprocess_flip preprocess_translate preprocess_l2norm",
    "recurrent": "rnn lstm gru rnncell lstmcell grucell zoneout_lstmcell",
    "selection": "compare where clip",
    "shape": "identity multiout output flatten reshape permute concat split slice",
    "source": "input weight",
    "text_pairs": "select_text pair_features cosine_loss in_batch_negatives",
    "token_recurrence": "causal_convolution gated_delta_rule",
    "tokens": "token_embedding bigram_embedding position_embedding next_token",
    "unsupported": "time_dist backbone_nnstreamer",
}
MODULE_BY_TYPE = {name: module for module, names in _TYPES_BY_MODULE.items() for name in names.split()}
LAYERS.set_package(__name__, MODULE_BY_TYPE)
