"""The INI front end: each type of data section builds a source and features from its keys."""
