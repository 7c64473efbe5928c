"""The benchmarks' networks, ready to time or to profile.

step = compile_step(make_problem("resnet18"), training=True)
step()  # queues one step; step.function and step.arguments are its parts
"""

from benchmarks.models.problems import MODELS, Problem, make_problem
from benchmarks.models.steps import LEARNING_RATE, MOMENTUM, Step, compile_step

__all__ = ["LEARNING_RATE", "MODELS", "MOMENTUM", "Problem", "Step", "compile_step", "make_problem"]
