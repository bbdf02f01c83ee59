"""Training scripts that test_trainers.py runs on two processes. docs/distributed.md quotes them."""
