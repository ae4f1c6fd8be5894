"""Chat data as Transformers renders it, and as TRL's SFTTrainer tokenizes and masks it."""

from importlib.resources import files
from tempfile import TemporaryDirectory

from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast
from trl import SFTConfig, SFTTrainer

from datasets import Dataset


def read_template(name):
    """Return one of the published chat templates that come with TRL."""
    return (files("trl") / "chat_templates" / f"{name}.jinja").read_text()


def render_chat(directory, messages, **variables):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(directory)
    return tokenizer.apply_chat_template(messages, tokenize=False, **variables)


def prepare_sample(directory, record):
    """Return the token IDs of `record`, and whether the loss covers each."""
    with TemporaryDirectory() as output_directory:
        config = SFTConfig(
            output_directory,
            use_cpu=True,
            bf16=False,
            max_length=None,
            assistant_only_loss="messages" in record,
        )
        trainer = SFTTrainer(
            AutoModelForCausalLM.from_pretrained(directory),
            config,
            train_dataset=Dataset.from_list([record], on_mixed_types="use_json"),
            processing_class=PreTrainedTokenizerFast.from_pretrained(directory),
        )
        batch = trainer.data_collator([trainer.train_dataset[0]])
    return batch["input_ids"][0].tolist(), (batch["labels"][0] != -100).tolist()
