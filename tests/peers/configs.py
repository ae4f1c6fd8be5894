"""What Transformers, PEFT and sentence-transformers make of a model's configuration files."""

import dataclasses
import inspect
import json
import re
from importlib import import_module

import peft
import sentence_transformers
import torch
import transformers
from PIL import Image


def tokenize(directory, texts):
    """Return the token ids of each text, their decodings, and the end token."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    token_ids = [tokenizer.encode(text) for text in texts]
    return token_ids, [tokenizer.decode(ids) for ids in token_ids], tokenizer.eos_token


def resave_tokenizer(source, target, **attributes):
    """Save a tokenizer beside an adapter, as TRL's trainer does."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    for name, value in attributes.items():
        setattr(tokenizer, name, value)
    tokenizer.save_pretrained(target)


def generate_greedily(directory, token_ids, max_new_tokens):
    model = transformers.AutoModelForCausalLM.from_pretrained(directory)
    output = model.generate(torch.tensor([token_ids]), max_new_tokens=max_new_tokens, do_sample=False)
    return output[0, len(token_ids) :].tolist()


def embed(directory, texts):
    return sentence_transformers.SentenceTransformer(str(directory)).encode(texts)


def resave_embedder(source, target):
    sentence_transformers.SentenceTransformer(str(source)).save(str(target), create_model_card=False)


def preprocess_images(directory, paths):
    processor = transformers.AutoImageProcessor.from_pretrained(directory, backend="pil")
    return processor(list(map(Image.open, paths)), return_tensors="np")["pixel_values"]


def get_config_defaults(model_type):
    """Return every field that the config class declares, with its default."""
    config_class = transformers.CONFIG_MAPPING[model_type]
    return json.loads(json.dumps({field.name: field.default for field in dataclasses.fields(config_class)}))


def get_default_tokenizer_classes(model_types):
    mapping, default = transformers.TOKENIZER_MAPPING, transformers.TokenizersBackend
    return {name: mapping.get(transformers.CONFIG_MAPPING[name], default).__name__ for name in model_types}


def list_generation_fields():
    return [name for name in vars(transformers.GenerationConfig()) if not name.startswith("_")]


def list_lora_fields():
    return [field.name for field in dataclasses.fields(peft.LoraConfig)]


def list_tokenizer_fields(class_name):
    """Return the constructor's parameters, and the keyword arguments that its base classes read."""
    tokenizer_class = getattr(transformers, class_name)
    names = set(tokenizer_class.SPECIAL_TOKENS_ATTRIBUTES)
    for base in tokenizer_class.__mro__:
        if "__init__" in vars(base) and base is not object:
            names |= set(inspect.signature(base.__init__).parameters)
            names |= set(re.findall(r'kwargs\.(?:pop|get)\(\s*"(\w+)"', inspect.getsource(base.__init__)))
    return sorted(name for name in names - {"self", "args", "kwargs"} if not name.startswith("_"))


def list_image_processor_fields(class_name):
    return sorted(getattr(transformers, class_name).valid_kwargs.__annotations__)


def list_module_fields(class_name):
    return getattr(
        import_module("sentence_transformers.sentence_transformer.modules"), class_name
    ).config_keys


def score_pairs(directory, pairs, max_length):
    """Return a classifier's logits for each pair of texts."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(directory)
    inputs = tokenizer(
        *map(list, zip(*pairs, strict=True)),
        padding=True,
        truncation=True,
        max_length=max_length,
        return_tensors="pt",
    )
    with torch.no_grad():
        return model(**inputs).logits.numpy()
