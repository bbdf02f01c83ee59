"""Merge the outputs of separate jobs: split manifests, and revisions on the Hub."""
