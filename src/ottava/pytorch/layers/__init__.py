"""Whole parts of a model, built from the modules: the transformer layer and the mixture of experts."""
