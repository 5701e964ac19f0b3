"""The one engine of every layer that multiplies by weights, dense or grouped.

A layer describes a `chain`, and hands it to `calls` with its `state`. That finds the plans and scales, and runs the
autograd `node`, whose `forward` and `backward` do the work, or their tapes (`taped`).
"""
