"""Tools for training runs: head scores over time, and BEMA."""
