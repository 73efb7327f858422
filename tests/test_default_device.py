"""Results do not depend on torch's default device. "meta" stands in for a GPU: any tensor made there fails the call."""

import pytest
import torch

from public_calls import CALLS, plain
from tiny import tiny_model

FAULTS = {
    "plot of a pattern": pytest.mark.xfail(strict=True, reason="plot_pattern makes tensors on the default device")
}


@pytest.mark.parametrize("call", [pytest.param(call, marks=FAULTS.get(call, ())) for call in CALLS])
def test_the_default_device_changes_nothing(call):
    model = tiny_model("llama")
    with torch.device("meta"):
        found = CALLS[call](model)
    torch.testing.assert_close(plain(found), plain(CALLS[call](tiny_model("llama"))), equal_nan=True)
