"""Does with `datasets` and TRL what `chats.py` does with the product, and prints one JSON object.

    trl_peer.py SOURCE THREADS prepare ALPACA_FILE
    trl_peer.py SOURCE THREADS dpo PAIRS_FILE LEARNING_RATE SETTING

SETTING is a type of PyTorch, and perhaps the word checkpointing.
"""

import json
import sys
import tempfile
from contextlib import redirect_stdout

import peft
import torch
import transformers
import trl

import datasets


def convert_alpaca_record(record):
    prompt = "\n\n".join(filter(None, (record["instruction"], record["input"])))
    return {
        "prompt": [{"role": "user", "content": prompt}],
        "completion": [{"role": "assistant", "content": record["output"]}],
    }


def prepare_samples(source, directory, dataset):
    trainer = trl.SFTTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(source),
        trl.SFTConfig(directory, use_cpu=True, bf16=False),
        train_dataset=dataset.map(convert_alpaca_record, remove_columns=dataset.column_names),
    )
    return {"samples": len(trainer.train_dataset)}


def train_by_dpo(source, directory, dataset, learning_rate, setting):
    config = trl.DPOConfig(
        directory,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing="checkpointing" in setting,
        learning_rate=float(learning_rate),
        per_device_train_batch_size=4,
        num_train_epochs=1,
        save_strategy="no",
    )
    trainer = trl.DPOTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(source, dtype=setting.split()[0]),
        args=config,
        train_dataset=dataset,
        peft_config=peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"),
    )
    return {"pairs_per_s": trainer.train().metrics["train_samples_per_second"]}


def main():
    source, thread_count, job, path, *arguments = sys.argv[1:]
    torch.set_num_threads(int(thread_count))
    torch.set_flush_denormal(True)
    with tempfile.TemporaryDirectory() as directory, redirect_stdout(sys.stderr):
        dataset = datasets.Dataset.from_json(path, cache_dir=directory)
        report = {"prepare": prepare_samples, "dpo": train_by_dpo}[job](
            source, directory, dataset, *arguments
        )
    print(json.dumps(report))


if __name__ == "__main__":
    main()
