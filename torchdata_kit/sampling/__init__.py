"""Which items form each batch, on each rank, in each epoch.

``sampler`` and ``loader`` hold the two public classes. Under them, a plan is a pure function of the
items, the settings, the seed and the epoch:

    items      what an epoch holds: indices, sorted by length, for each copy of each group
    plan       an epoch's batches, and which of them share a step
    fixed      plans for one axis of lengths, whose ``shapes`` are the same in every epoch
    drafts     plans that are drawn anew: ``rows``, ``two_axes`` or ``shapes``, inside ``windows``
    planner    the plan of any epoch, or of the rest of one
    progress   where a run stands; ``state`` is its saved form, ``identity`` its dataset's
"""
