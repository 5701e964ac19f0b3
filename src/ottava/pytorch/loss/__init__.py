"""A linear head and its cross entropy as one step: the mathematics, the loop over chunks of tokens, and autograd."""
