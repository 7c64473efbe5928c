"""A user's program, for mypy to read. It is never run: `test_types.py` checks the types that it asserts."""

from typing import Any, assert_type

import numpy as np

import symcl
import symcl.tensor as T
from symcl import DeviceArray, In, Out, Variable
from symcl.distributed import all_reduce, broadcast, shard
from symcl.gradient import hessian, jacobian, subgraph_grad, verify_grad
from symcl.graph.core import Array
from symcl.ifelse import ifelse

x, data = T.fmatrix("x"), np.ones((2, 2), "float32")
w, b = symcl.shared(data, "w"), symcl.shared(data[0], "b")
parameters, cost = [w, b], (x @ w + b).sum()
updates = {w: w + 1}

assert_type(symcl.function([x], cost)(data), Array)
assert_type(symcl.function([x], Out(cost))(x=[[1, 2]]), Array)
assert_type(symcl.function([x], Out(cost, on_device=True)).copy(swap={w: w})(data), DeviceArray)
assert_type(symcl.function([In(x, value=data)], [cost, w], updates=updates, givens=[(b, data[0])])(), list[Array])
assert_type(symcl.function([x], [Out(cost, on_device=True)])(data), list[DeviceArray])
assert_type(symcl.function([x], {"cost": cost}, device="cpu")(DeviceArray.from_numpy(data)), dict[str, Array])
assert_type(symcl.function([x], updates=symcl.optim.adam(cost, parameters, 0.1))(data), list[Array])
assert_type(symcl.function([x], [cost, Out(cost, on_device=True)], "FAST_RUN")(data), Any)
assert_type(symcl.clone(cost, {w: x}), Variable)

assert_type(symcl.grad(cost, w), Variable)
assert_type(symcl.grad(cost, parameters, disconnected_inputs="ignore"), list[Variable])
assert_type(symcl.grad(None, (w, x), known_grads={cost: 1}), tuple[Variable, ...])
assert_type(symcl.grad(cost, w, return_disconnected="None"), Any)
assert_type(symcl.Lop(cost, [w, x], 1), list[Variable])
assert_type(symcl.Rop(cost, [w, x], [x, x]), Variable)
assert_type(jacobian(x, w), Variable)
assert_type(hessian(cost, parameters), list[Variable])
assert_type(subgraph_grad([w], [x], cost=cost), tuple[list[Variable], list[Variable]])
verify_grad(T.tanh, [data])

assert_type(ifelse(cost > 0, x, data), Variable)
assert_type(ifelse(cost > 0, parameters, [x, x[0]]), list[Variable])
assert_type(symcl.debugprint(cost, file="str"), str)
assert_type(all_reduce(cost), Variable)
assert_type(all_reduce([cost, w], "sum"), list[Variable])
assert_type(shard(["a", "b"]), list[str])
shard(data).sum()
broadcast(updates)
symcl.save_parameters("model.npz", parameters)

# Each of these is a mistake, and an unneeded `ignore` is an error too.
symcl.function([data], cost)  # type: ignore[list-item]
symcl.function([x], cost, update=updates)  # type: ignore[call-overload]
symcl.grad(cost, w, disconnected_inputs="skip")  # type: ignore[call-overload]
symcl.optim.sgd(cost, [x], 0.1)  # type: ignore[list-item]
all_reduce(cost, "max")  # type: ignore[call-overload]
