"""Walks the libraries' own lists of fields, so that a new field or a changed default fails a test.

Unless a test says otherwise, a field that the importer neither reads nor skips is rejected when it is enabled.
"""

import ast
import inspect
from dataclasses import fields

import pytest

from nntrainer_cli.errors import InputError
from nntrainer_cli.interchange.huggingface import images, peft, sentence_modules, tokenizer_config
from nntrainer_cli.interchange.huggingface.family import Config, all_families, any_family_of, families
from nntrainer_cli.interchange.huggingface.tokenizer_classes import (
    DEFAULT_CLASS_NAMES,
    OVERRIDING_MODEL_TYPES,
    TOKENIZER_CLASSES,
)
from nntrainer_cli.jobs.sampling import UNSUPPORTED_FIELDS, UNSUPPORTED_SAMPLING_FIELDS, Sampling
from tests.oracles import call_peer

pytestmark = pytest.mark.peers
REJECTED_CONFIG_FIELDS = """
    is_encoder_decoder is_decoder add_cross_attention scale_attn_by_inverse_layer_idx use_swiglu_ffn
    final_logit_softcapping attn_logit_softcapping use_bidirectional_attention
"""
REJECTED_TOKENIZER_FIELDS = """
    split_special_tokens sanitize_control_tokens fix_mistral_regex
    clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output
    vocab merges gguf_file tokenizer tokenizer_object post_processor tokenizer_padding tokenizer_truncation unk_id
"""
REJECTED_LORA_FIELDS = """
    modules_to_save rank_pattern alpha_pattern megatron_config trainable_token_indices loftq_config eva_config
    corda_config astra_config lora_ga_config use_dora velora_config alora_invocation_tokens use_qalora
    monteclora_config layer_replication runtime_config lora_bias target_parameters use_bdlora arrow_config
    kasa_config ensure_weight_tying
"""
#: Overridden by `max_tokens`; options of caches, outputs, beam search and speculative decoding; unused token ids.
GENERATION_FIELDS_WITHOUT_EFFECT = """
    max_length max_new_tokens transformers_version renormalize_logits remove_invalid_values
    use_cache cache_implementation cache_config max_cache_len compile_config disable_compile prefill_chunk_size
    continuous_batching_config low_memory
    output_attentions output_hidden_states output_scores output_logits return_dict_in_generate
    early_stopping length_penalty diversity_penalty
    use_mtp is_assistant num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold
    prompt_lookup_num_tokens max_matching_ngram_size assistant_early_exit assistant_lookbehind target_lookbehind
    speculation_type pad_token_id bos_token_id decoder_start_token_id
"""


def describe_model(values):
    config = Config(values, "config.json")
    sections = any_family_of(config).describe(config)
    config.finish()
    return sections


def list_quoted_words(module):
    """Return the words in the string literals of `module`, except docstrings: the fields that it reads or skips."""
    nodes = list(ast.walk(ast.parse(inspect.getsource(module))))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    literals = (node.value for node in nodes if isinstance(node, ast.Constant) and node not in docstrings)
    return {word for literal in literals if isinstance(literal, str) for word in literal.split()}


@pytest.mark.parametrize("family_name", sorted(all_families().keys() - {"timm_wrapper"}))
def test_config_fields_and_defaults(family_name):
    model_type = family_name.replace("xlm_", "xlm-")
    defaults = call_peer("configs:get_config_defaults", model_type)
    minimal = {"model_type": model_type}
    assert describe_model(minimal) == describe_model(minimal | defaults)
    unknown_fields = set()
    for name in defaults:
        try:
            describe_model(minimal | {name: True})
        except InputError as error:
            if "without it the model might give other numbers" in str(error):
                unknown_fields.add(name)
    assert unknown_fields <= {*REJECTED_CONFIG_FIELDS.split(), "problem_type"}


@pytest.mark.parametrize("class_name", TOKENIZER_CLASSES)
def test_tokenizer_fields(class_name):
    names = set(call_peer("configs:list_tokenizer_fields", class_name))
    assert names - list_quoted_words(tokenizer_config) <= set(REJECTED_TOKENIZER_FIELDS.split())


def test_default_tokenizer_classes():
    model_types = [*DEFAULT_CLASS_NAMES, *OVERRIDING_MODEL_TYPES, *families()]
    expected = dict.fromkeys(model_types, "TokenizersBackend") | DEFAULT_CLASS_NAMES
    assert call_peer("configs:get_default_tokenizer_classes", model_types) == expected


def test_generation_fields():
    """A field that Transformers does not declare has no effect there, and is ignored."""
    applied = {field.name for field in fields(Sampling)} | {"do_sample", "eos_token_id"}
    rejected = UNSUPPORTED_FIELDS.keys() | UNSUPPORTED_SAMPLING_FIELDS.keys()
    expected = applied | rejected | set(GENERATION_FIELDS_WITHOUT_EFFECT.split())
    assert set(call_peer("configs:list_generation_fields")) == expected


def test_lora_fields():
    assert set(call_peer("configs:list_lora_fields")) - list_quoted_words(peft) <= set(
        REJECTED_LORA_FIELDS.split()
    )


@pytest.mark.parametrize(
    "class_name", ["ViTImageProcessorPil", "BitImageProcessorPil", "ConvNextImageProcessorPil"]
)
def test_image_processor_fields(class_name):
    names = set(call_peer("configs:list_image_processor_fields", class_name))
    assert names - list_quoted_words(images) == {
        "do_pad",
        "pad_size",
        "input_data_format",
        "image_seq_length",
    }


@pytest.mark.parametrize("class_name", ["Transformer", "Pooling", "Normalize"])
def test_sentence_transformers_fields(class_name):
    names = set(call_peer("configs:list_module_fields", class_name)) - list_quoted_words(sentence_modules)
    assert names <= {"processing_kwargs", "query_length", "document_length", "query_expansion"}
