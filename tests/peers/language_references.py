"""Computes tests/interchange/huggingface/decoders/references.json.

To rewrite it: .venv-peers/bin/python -m tests.peers.language_references [NAME...]
With names, it computes only those tiny models and keeps the other entries.
"""

import json
import sys
import tempfile
from pathlib import Path

import peft
import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

from tests.interchange.huggingface.decoders import tiny


def chat_loss(model, tokenizer):
    """The mean over all answers' tokens. The chats are put together piece by piece, without the template."""
    total, count = 0, 0
    for chat in tiny.CHATS:
        tokens, labels = [], []
        for role, text in chat:
            for piece, learnt in (
                (f"<|start|>{role}\n", False),
                (f"{text}<|end|>", role == "assistant"),
                ("\n", False),
            ):
                new = tokenizer.encode(piece)
                tokens, labels = tokens + new, labels + (new if learnt else [-100] * len(new))
        logits = model(torch.tensor([tokens])).logits[0, :-1]
        total += torch.nn.functional.cross_entropy(logits, torch.tensor(labels[1:]), reduction="sum")
        count += sum(label >= 0 for label in labels)
    return total / count, count


def convert_to_saved_layout(model, tensors):
    """Experts have other names and shapes in a checkpoint than in memory."""
    has_experts = any(name.endswith("experts.down_proj") for name in tensors)
    return revert_weight_conversion(model, tensors) if has_experts else tensors


def gradients(model, loss):
    loss.backward()
    named = {name.replace(".default", ""): p.grad for name, p in model.named_parameters() if p.requires_grad}
    saved = convert_to_saved_layout(model, named).items()
    return loss.item(), {name: [list(each.shape), *tiny.summary(name, each.numpy())] for name, each in saved}


def reference(config, directory):
    blank = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
    saved = convert_to_saved_layout(blank, dict(blank.named_parameters()))
    tiny.write_model(directory, config, {name: p.shape for name, p in saved.items()})
    model = transformers.AutoModelForCausalLM.from_pretrained(directory, attn_implementation="eager").eval()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(directory / "tokenizer.json"))
    prompt = tokenizer.encode(tiny.PROMPT)
    greedy = model.generate(torch.tensor([prompt]), max_new_tokens=24, do_sample=False)[0, len(prompt) :]
    result = {"greedy": greedy.tolist(), "tokens": chat_loss(model, tokenizer)[1]}
    result["loss"], result["weights"] = gradients(model, chat_loss(model, tokenizer)[0])
    adapted = with_adapter(model, tiny.ALPHA)
    result["adapted_loss"], result["adapter"] = gradients(adapted, chat_loss(adapted, tokenizer)[0])
    return result


def with_adapter(model, alpha):
    """On all projections, and with the same rank on any experts and routers."""
    suffixes = "experts.gate_up_proj", "experts.down_proj", "mlp.gate.weight", "moe.router.weight"
    targets = {"target_modules": "all-linear"}
    if parameters := [name for name, _ in model.named_parameters() if name.endswith(suffixes)]:
        modules = [name for name, each in model.model.named_modules() if isinstance(each, torch.nn.Linear)]
        targets = {"target_modules": modules, "target_parameters": parameters}
    return add_random_adapter(model, lora_alpha=alpha, **targets)


def add_random_adapter(model, **settings):
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=tiny.RANK, **settings)).eval()
    for name, parameter in adapted.named_parameters():
        if parameter.requires_grad:
            parameter.data = torch.from_numpy(tiny.values(name.replace(".default", ""), parameter.shape))
    return adapted


def save_adapter(base_directory, adapter_directory, settings):
    """Save a random adapter with these fields of `LoraConfig`, and return its loss."""
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(base_directory / "tokenizer.json"))
    base = transformers.AutoModelForCausalLM.from_pretrained(base_directory)
    adapted = add_random_adapter(base, lora_alpha=tiny.ALPHA, **settings)
    adapted.save_pretrained(adapter_directory)
    return chat_loss(adapted, tokenizer)[0].item()


def published(name):
    """`name` is a Hub repository or a directory."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer, prompt = transformers.AutoTokenizer.from_pretrained(name), tiny.PROMPT
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    tokens = torch.tensor([tokenizer.encode(prompt)])
    result = {
        "greedy": model.generate(tokens, max_new_tokens=24, do_sample=False)[0, tokens.shape[1] :].tolist()
    }
    adapted = with_adapter(model, tiny.MILD_ALPHA).double()  # in float32, PEFT's own rounding reaches 1e-4
    tokens = torch.tensor([[*tokenizer.encode(tiny.PROMPT), tokenizer.eos_token_id]])
    loss = torch.nn.functional.cross_entropy(adapted(tokens).logits[0, :-1], tokens[0, 1:])
    result["adapted_loss"], result["adapter"] = gradients(adapted, loss)
    return result


def compute_loss(directory):
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(directory / "tokenizer.json"))
    return chat_loss(transformers.AutoModelForCausalLM.from_pretrained(directory), tokenizer)[0].item()


def load_exports(base_directory, adapter_directory, merged_directory, resaved_adapter_directory):
    """Return the losses of a merged model and of an adapter on its base, and save both again."""
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(merged_directory / "tokenizer.json"))
    merged = transformers.AutoModelForCausalLM.from_pretrained(merged_directory)
    is_causal = (
        type(transformers.AutoConfig.from_pretrained(base_directory))
        in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    )
    loader = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForImageTextToText
    base = loader.from_pretrained(base_directory)
    for model in (merged, base):
        model.set_attn_implementation("eager")  # the default ignores soft caps
    adapted = peft.PeftModel.from_pretrained(base, adapter_directory)
    losses = [chat_loss(model.eval(), tokenizer)[0].item() for model in (merged, adapted)]
    adapted.save_pretrained(resaved_adapter_directory)
    merged.save_pretrained(merged_directory)
    return losses


if __name__ == "__main__":
    names = sys.argv[1:]
    found = json.loads(tiny.REFERENCES.read_text()) if names else {}
    with tempfile.TemporaryDirectory() as work:
        found |= {name: reference(tiny.CONFIGS[name], Path(work, name)) for name in names or tiny.CONFIGS}
    found |= {name: published(name) for name in (() if names else tiny.PUBLISHED)}
    found["made with"] = {each.__name__: each.__version__ for each in (torch, transformers, peft)}
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in found.items())
    tiny.REFERENCES.write_text("{\n" + ",\n".join(lines) + "\n}\n")
