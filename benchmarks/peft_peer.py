"""Tunes a language model with PEFT as `language.py` does with the product, and prints one JSON object.

It imports nothing of the product, so that it runs in any environment that has PEFT.
"""

import argparse
import json
import statistics
import time

import peft
import torch
import transformers

#: A mixture of experts is timed with each, and the fastest counts. `batched_mm` would copy an expert for each token.
EXPERTS_IMPLEMENTATIONS = ("eager", "grouped_mm")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("setting", help="a type of PyTorch, and perhaps the word checkpointing or autocast")
    for name in ("--threads", "--steps", "--tokens"):
        parser.add_argument(name, type=int, required=True)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.set_flush_denormal(True)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        options.source, dtype=options.setting.split()[0]
    )
    if "checkpointing" in options.setting:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    adapters = peft.LoraConfig(r=8, lora_alpha=8, target_modules="all-linear")
    model = peft.get_peft_model(model, adapters).train().to(options.device)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], fused=True)
    tokens = torch.randint(model.config.vocab_size, (1, options.tokens), device=options.device)
    on_gpu, step_seconds = options.device == "cuda", []
    has_experts = hasattr(model.config, "num_experts_per_tok")
    for implementation in EXPERTS_IMPLEMENTATIONS if has_experts else [None]:
        if implementation:
            model.get_base_model().set_experts_implementation(implementation)
        step_seconds.append(time_steps(model, optimizer, tokens, options))
    device_bytes = torch.cuda.max_memory_allocated() if on_gpu else 0
    print(json.dumps({"step_ms": 1000 * min(step_seconds), "device_bytes": device_bytes}))


def time_steps(model, optimizer, tokens, options):
    """Return the median seconds of an update."""
    seconds = []
    for _ in range(options.steps):
        began = time.perf_counter()
        with torch.autocast(options.device, torch.bfloat16, enabled="autocast" in options.setting):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if options.device == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds)


if __name__ == "__main__":
    main()
