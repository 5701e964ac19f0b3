"""The one engine of every layer that multiplies by weights, dense or grouped.

A call goes through these files in turn. Each is listed with the records that it is given.

    calls.py     Layer, Chain, Inputs   checks the input, and finds the plans and delayed scales
    node.py      Call, with its Hooks   the one autograd node
    taped.py     Settings               both passes as functions of flat lists of tensors, which a tape repeats
    forward.py   Job, Extras            the forward pass, which leaves a SavedChain
    backward.py  Job, Extras            the backward pass, which reads it

The Python of calls.py and node.py runs on every call, so they use plain tuples and build records by position, which
costs the host least. The Python behind a tape runs only until the tape is recorded.

    chain.py     what a layer asks for: Chain and Stage, and their tensors, Inputs and StageInputs
    state.py     LayerState: what a layer keeps between calls
    job.py       the passes' records: Job (with Wanted), Extras, StageContext, SavedChain and SavedStage
    weights.py   cached weights, `main_grad`, and queued weight gradients
    kept.py      `keep_casts`: when a weight's cast may serve later calls
    residuals.py a residual's two sums, in the last GEMM and in the first norm's gradient
    dtensor.py   DTensors: the roles that their placements give the ranks, and their local parts
    agreement.py how ranks with parts of one matrix come to the same scales
    gather.py    sequence parallelism: what is all-gathered, and when it is quantized
    codes.py     all-gathers and splits of quantized copies
    overlap.py   GEMMs in pieces, beside a collective
"""
