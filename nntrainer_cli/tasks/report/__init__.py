"""The sections of `eval --report`, which tasks choose from. They give figures as plain data."""
