"""Which items form each batch, on each rank, in each epoch.

items      what an epoch holds: indices, sorted by length, for each copy of each group
shapes     how many items each batch takes; the same in every epoch
plan       which items fill the shapes, and which batches share a step
progress   where a run stands, and the saved form of that
sampler, loader    the two public classes, and with ``world`` the only users of torch
"""
