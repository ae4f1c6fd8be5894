"""Decoders of image and audio files, on Pillow and soundfile. Importing one imports its library."""
