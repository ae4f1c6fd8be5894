"""Language models and encoders in the directories of the Hugging Face Hub, and adapters in those of PEFT."""
