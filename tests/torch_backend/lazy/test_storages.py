"""A buffer lasts, and is computed, exactly as long as something owns its storage."""

import copy
import gc

import pytest
import torch
from torch.testing import assert_close

from symcl.torch._lazy import memory, storages
from symcl.torch._lazy.device_state import state_for
from symcl.torch._lazy.lazy_trace import LazyBuffer

pytestmark = pytest.mark.usefixtures("on_numpy")


def grid(device, dtype=torch.float32):
    return torch.arange(-4, 5, dtype=dtype).reshape(3, 3).to(device)


HOLDS = {
    "tensor": (lambda y: y, lambda held: held.cpu()),
    "view": (lambda y: y.t(), lambda held: held.cpu().t()),
    "storage": (lambda y: y.untyped_storage(), lambda held: torch.empty(0).set_(held.cpu()).view(3, 3)),
    "method": (lambda y: y.untyped_storage().cpu, lambda held: torch.empty(0).set_(held()).view(3, 3)),
    "autograd": (lambda y: (y * grid("ocl").requires_grad_()).grad_fn, lambda held: held._saved_self.cpu()),
}


@pytest.mark.parametrize("holder", HOLDS)
def test_a_storage_that_anything_holds_is_not_used_again(holder):
    (hold, read), x, kept = HOLDS[holder], grid("ocl"), []
    for step in range(2, 7):
        kept.append(hold((x * step).neg()))
        torch.ocl.synchronize()
    assert_close(list(map(read, kept)), [grid("cpu") * -step for step in range(2, 7)])


def test_a_storage_is_used_again_only_in_the_same_mode():
    x = grid("ocl")
    for is_inference in (False, False, False, True, True, True, False):
        with torch.inference_mode(is_inference):
            assert x.exp().is_inference() == is_inference
        torch.ocl.synchronize()


def test_an_upload_goes_with_its_tensor_while_work_is_waiting():
    waiting = grid("ocl") + 1
    array = memory.buffer_of(uploaded := grid("ocl")).array
    del uploaded
    assert not [x for x in gc.get_referrers(array) if isinstance(x, LazyBuffer)]
    assert_close(waiting.cpu(), grid("cpu") + 1)


@pytest.mark.parametrize("holder", HOLDS)
def test_a_value_is_not_computed_once_its_last_holder_has_gone(holder):
    y = grid("ocl").neg()
    buffer = memory.buffer_of(y)
    HOLDS[holder][0](y)
    del y
    torch.ocl.synchronize()
    assert buffer.array is None


@pytest.mark.parametrize("most_kept", [2, 100])
def test_no_entry_outlives_its_storage(most_kept, monkeypatch):
    monkeypatch.setattr(storages, "_MOST_KEPT", most_kept)
    x, state = grid("ocl"), state_for(None)
    for _ in range(3):
        kept = [x.neg().neg() + 1, x.clone().resize_(20)[:9], copy.deepcopy(x * 2)]
        assert_close([y.cpu().view(3, 3) for y in kept], [grid("cpu") + 1, grid("cpu"), grid("cpu") * 2])
    del x, kept
    state.storages.clear()
    gc.collect()
    assert not [buffer for buffer in storages.BUFFERS.values() if buffer.state is state]
