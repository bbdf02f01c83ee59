"""Which items form each batch, on each rank, in each epoch.

``sampler`` and ``loader`` hold the two public classes. The arithmetic under them is pure NumPy:

    items      what an epoch holds: indices, sorted by length, for each copy of each group
    shapes     how many items each batch takes; the same in every epoch
    plan       which items fill the shapes, and which batches share a step
    planner    the plan of any epoch, or of the rest of one
    progress   where a run stands; ``state`` is its saved form
"""
