"""Concept encoding: what a model's residual stream says about the task that it is doing."""
