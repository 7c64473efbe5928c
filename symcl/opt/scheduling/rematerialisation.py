"""Rematerialisation: a map works out a stored tensor's elements again, where that saves loading them.

An activation is stored for the next convolution. Its gradient's mask needs it too, but goes on to meet the activation's
input in the gradient of a normalisation. Computed from that input, the mask costs no load of its own.
"""

from symcl.opt.ir.expansion import Expander
from symcl.opt.ir.tensors import Map, Setting, Tensor
from symcl.opt.ir.values import Call, Read, walk
from symcl.opt.scheduling.state import StageIR

_MOST_OPERATIONS = 8
_LEAST_BYTES = 2**20  # anything smaller comes from a cache


def _cheap_chain(stored: Tensor, setting: Setting) -> list[Tensor]:
    """The large tensors behind a stored map, if they are a short chain of cheap maps from just one array."""
    least, chain, operations = setting.estimate(stored.nbytes) // 2, [stored], 0
    while isinstance(link := chain[-1], Map) and (link is stored or not link.materialised):
        values = walk(link.bodies)
        calls = [value for value in values if isinstance(value, Call)]
        large = [v for v in values if isinstance(v, Read) and setting.estimate(v.tensor.nbytes) > least]
        operations += max(len(calls), 1)
        is_cheap = operations <= _MOST_OPERATIONS and not any(call.function.costly for call in calls)
        if not is_cheap or len(large) != 1 or large[0].lookups or link.wanted_order:
            return []
        chain.append(large[0].tensor)
    return chain if setting.estimate(chain[-1].nbytes) < 3 * least else []


def rematerialise(stage: StageIR) -> None:
    """Rewrite formulas in place. The tensors stay in a valid order."""
    tensors, setting = stage.tensors, stage.setting
    sources = [tensor.sources for tensor in tensors]
    last_reader = {source: number for number, own in enumerate(sources) for source in own}
    for number, (tensor, own) in enumerate(zip(tensors, sources, strict=True)):
        if not isinstance(tensor, Map) or tensor.wanted_order:
            continue
        for source in own:
            is_twin = source.materialised and (source.shape, source.order) == (tensor.shape, tensor.order)
            is_large = is_twin and setting.estimate(source.nbytes) >= _LEAST_BYTES
            if is_large and any(last_reader[link] > number for link in _cheap_chain(source, setting)[1:]):
                tensor.body = Expander({source}.__contains__)(tensor.body)
