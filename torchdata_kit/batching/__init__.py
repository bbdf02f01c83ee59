"""What both datasets share: keyed randomness, built batches, bad items and collation."""
