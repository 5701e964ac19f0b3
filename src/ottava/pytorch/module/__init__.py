"""The linear layers and the norms: they own parameters, and hand the work to `ottava.pytorch.linear`."""
