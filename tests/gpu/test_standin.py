"""The stand-in keeps CUDA's rules. If it did not, the tests that run on it could not fail."""

import pytest
import torch

from . import standin

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("counted")]


def captured(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


def test_devices_do_not_mix_and_fresh_memory_is_dirty():
    assert torch.empty(3, device="cuda").isnan().all()
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(3, device="cuda") + torch.ones(3)


def test_copies_waits_and_allocations_are_counted(counted):
    with counted() as seen:
        x = torch.ones(100).pin_memory().to("cuda", non_blocking=True)
        x[x > 0].sum().item()
        torch.ones(1).cuda()
    assert [event.kind for event in seen.uploads] == ["async upload", "upload"]
    assert [event.op for event in seen.waits] == ["index by a mask", "_local_scalar_dense", "copy_"]
    assert max(event.nbytes for event in seen.allocations) == 400
    assert all(event.line.startswith("gpu/test_standin.py") for event in seen.events)


def test_a_capture_runs_nothing_and_a_replay_reads_the_same_addresses():
    x = torch.ones(3, device="cuda")
    graph, doubled = captured(lambda: x.add_(1) * 2)
    assert x.tolist() == [1, 1, 1] and doubled.isnan().all()
    x.fill_(4)
    graph.replay()
    assert x.tolist() == [5, 5, 5] and doubled.tolist() == [10, 10, 10]


def test_a_capture_cannot_wait():
    x = torch.ones(1, device="cuda")
    with pytest.raises(RuntimeError, match="not permitted"):
        captured(x.item)


def test_a_graph_does_not_keep_its_inputs_alive():
    inputs = [torch.ones(3, device="cuda")]
    graph, _ = captured(lambda: inputs[0] * 2)
    inputs.clear()
    with pytest.raises(RuntimeError, match="freed"):
        graph.replay()


@pytest.mark.interpreted
@pytest.mark.skipif(standin.mode != "triton", reason="needs the stand-in's --triton")
def test_inductors_kernels_run_and_are_captured(counted):
    function = torch.compile(lambda x: x.exp().softmax(-1) + 1)
    x = torch.randn(4, 8, device="cuda")
    with counted() as seen:
        function(x)
    assert any(event.op.startswith("triton_") for event in seen.launches)
    graph, result = captured(lambda: function(x))
    x.normal_()
    graph.replay()
    torch.testing.assert_close(result.cpu(), x.cpu().exp().softmax(-1) + 1)
