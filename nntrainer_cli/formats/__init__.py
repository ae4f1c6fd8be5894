"""Weight files: NNTrainer's `.bin` and `.safetensors`, read and written a piece at a time."""
