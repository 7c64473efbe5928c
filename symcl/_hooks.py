"""The registration of higher layers with lower ones, which may not import them.

Theano's API reaches upward in a few places: `x.eval()` compiles a function, and `T.grad` is `symcl.grad`.
"""

from symcl import gradient, tensor
from symcl.compile.function import function
from symcl.graph.core import hooks
from symcl.graph.interpreter.test_values import compute_test_values
from symcl.graph.ops.user_defined import typed_node

hooks.compute_test_values = compute_test_values
hooks.typed_node = typed_node
hooks.function = function
vars(tensor).update({name: getattr(gradient, name) for name in tensor.FROM_GRADIENT})
