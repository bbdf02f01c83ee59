"""Training scripts that the tests run on two processes. The docs quote them."""
