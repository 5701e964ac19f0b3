"""How an op is checked, run, traced and replayed. Torch's private names are in `internals`."""
