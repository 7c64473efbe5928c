"""What `ocl` holds, as `torch.ocl`'s queries tell it."""

import gc

import torch

import symcl.torch  # noqa: F401

MIB = 2**20


def settled():
    gc.collect()
    torch.ocl.synchronize()
    torch.ocl.empty_cache()
    torch.ocl.reset_peak_memory_stats()
    return torch.ocl.memory_allocated()


def test_the_queries_follow_tensors_and_working_memory():
    before = settled()
    x = torch.ones(2 * MIB, device="ocl")
    # The first trace may free a few bytes that earlier tests left.
    assert 7.9 * MIB < torch.ocl.memory_allocated() - before < 9 * MIB
    assert x.cumsum(0).cumsum(0)[1].item() == 3
    assert torch.ocl.memory_allocated("ocl") - before < 9 * MIB
    assert 23 * MIB <= torch.ocl.max_memory_allocated() - before <= torch.ocl.max_memory_reserved()
    free, total = torch.ocl.mem_get_info()
    assert total - free == torch.ocl.memory_reserved() >= 24 * MIB
    del x
    assert settled() - before < MIB
    assert torch.ocl.max_memory_reserved() == torch.ocl.memory_reserved() < before + MIB
