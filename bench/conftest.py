import pytest
import torch


@pytest.fixture
def timed(benchmark):
    """timed(group, function, rounds): the members of a group are printed side by side, with their ratios.

    The docs quote the least time, so of two rounds the first serves as the warm-up.
    """

    def run(group, function, rounds=5):
        benchmark.group = group
        with torch.no_grad():
            return benchmark.pedantic(function, rounds=rounds, warmup_rounds=int(rounds > 2))

    return run
