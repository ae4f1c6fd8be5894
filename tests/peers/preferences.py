"""The loss and the gradients of TRL's DPOTrainer."""

from tempfile import TemporaryDirectory

from peft import PeftModel
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast
from trl import DPOConfig, DPOTrainer

from datasets import Dataset


def compute_dpo_step(base_directory, adapter_directory, records, beta, max_length):
    """Return the loss and the reward accuracy of one batch against the base, and the adapter's gradients by name."""
    base, reference = (AutoModelForCausalLM.from_pretrained(base_directory) for _ in range(2))
    model = PeftModel.from_pretrained(base, adapter_directory, is_trainable=True)
    with TemporaryDirectory() as output_directory:
        config = DPOConfig(output_directory, use_cpu=True, bf16=False, beta=beta, max_length=max_length)
        trainer = DPOTrainer(
            model,
            reference,
            config,
            train_dataset=Dataset.from_list(records),
            processing_class=PreTrainedTokenizerFast.from_pretrained(base_directory),
        )
        loss = trainer.compute_loss(model.train(), trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()
    gradients = {
        name.replace(".default", ""): parameter.grad.numpy()
        for name, parameter in model.named_parameters()
        if parameter.grad is not None
    }
    return loss.item(), trainer._metrics["train"]["rewards/accuracies"][-1], gradients
