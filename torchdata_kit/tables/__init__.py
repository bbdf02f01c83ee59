"""Delimited text, JSON and Parquet, read as Arrow tables."""
