"""INI reading and typed properties."""
