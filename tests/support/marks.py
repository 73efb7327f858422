"""Keeps a few cases of a large parametrisation in the quick set."""

import pytest


def slow_except(cases, *quick):
    """Marks `slow` each case that is not named. A case is one value, or a `pytest.param` of one."""
    params = [case if hasattr(case, "marks") else pytest.param(case) for case in cases]
    unknown = [name for name in quick if name not in [param.values[0] for param in params]]
    assert not unknown, f"{unknown} are not among the cases"
    return [
        param if param.values[0] in quick else pytest.param(*param.values, marks=[*param.marks, pytest.mark.slow])
        for param in params
    ]
