"""Mel data: manifests, recipes, the dataset and packing."""
