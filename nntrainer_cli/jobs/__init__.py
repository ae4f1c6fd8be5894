"""What is done with a session: loading and saving, training, evaluating. The API and the commands share it."""
