"""Results do not depend on torch's default device. "meta" stands in for a GPU: any tensor made there fails the call."""

import pytest
import torch

from marks import slow_except
from public_calls import CALLS, plain
from tiny import tiny_model


@pytest.mark.parametrize("call", slow_except(CALLS, *(CALLS.keys() - {"study of a model"})))
def test_the_default_device_changes_nothing(call):
    model = tiny_model("llama")
    with torch.device("meta"):
        found = CALLS[call](model)
    torch.testing.assert_close(plain(found), plain(CALLS[call](tiny_model("llama"))), equal_nan=True)
