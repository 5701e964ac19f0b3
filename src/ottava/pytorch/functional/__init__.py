"""Ops on matrices, without autograd. Each has one entry point, a plain-PyTorch reference and its backends."""

from ottava.pytorch.functional import cases  # noqa: F401  # importing it declares them
