"""Commands, progress bars and tables: the only code that prints."""
