"""How the first rank reads input for all ranks, with the process group mocked."""

from unittest import mock

import pytest
import torch.distributed as dist

from sh_compile.cli.tensor_parallel import AllRanks


def test_a_read_that_times_out_is_not_taken_for_a_heartbeat(monkeypatch):
    monkeypatch.setattr(dist, "get_rank", lambda: 0)
    # The mock fails after 20 calls, so that an endless loop does not hang the test.
    monkeypatch.setattr(dist, "broadcast_object_list", mock.Mock(side_effect=[None] * 20))
    with pytest.raises(TimeoutError, match="the input"):
        AllRanks().read_input(mock.Mock(side_effect=TimeoutError("the input timed out")))
