"""A module for each API, named after its engine. Each has `list_devices` and `DRIVER`, its class."""
