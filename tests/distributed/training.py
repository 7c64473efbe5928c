"""A small network with batch statistics, and a training loop that any number of ranks can run."""

import numpy as np

import symcl
import symcl.tensor as T
from symcl.distributed import all_reduce, broadcast, rank, shard, size

BATCH = 12  # over all ranks
SHAPES = {"filters": (3, 1, 3, 3), "hidden": (48, 3000), "bias": (3000,), "last": (3000, 50)}  # several buckets


def build(reduce=all_reduce, device=None):
    """The step, and the state that it updates. Each rank starts from numbers of its own."""
    generator = np.random.default_rng(rank())
    weights = [symcl.shared(generator.normal(0, 0.1, shape), name) for name, shape in SHAPES.items()]
    x, y = T.dtensor4(), T.ivector()
    features = T.nnet.conv2d(x, weights[0]).flatten(2)
    centred = features - reduce(features.mean(0))
    scores = T.nnet.relu(centred @ weights[1] + weights[2]) @ weights[3]
    loss = T.nnet.categorical_crossentropy(T.nnet.softmax(scores), y).mean()
    mean_loss, *gradients = reduce([loss, *symcl.grad(loss, weights)])
    updates = symcl.optim.sgd(gradients, weights, 0.05, momentum=0.9)
    return symcl.function([x, y], mean_loss, updates=updates, device=device), list(updates)


def train(step, batches):
    """The losses of the batches with these numbers."""
    generator = np.random.default_rng(100)
    x, y = shard(generator.normal(size=(6 * BATCH, 1, 6, 6))), shard(generator.integers(50, size=6 * BATCH, dtype="i"))
    rows = BATCH // size()
    return [step(x[i * rows : (i + 1) * rows], y[i * rows : (i + 1) * rows]) for i in batches]


def run(batches, resume=None, save=None):
    """Train, and write each rank's losses and final state to the current folder."""
    step, state = build()
    if resume and rank() == 0:
        symcl.load_parameters(resume, state)
    broadcast(state)
    np.savez(f"rank{rank()}.npz", train(step, batches), *(x.get_value() for x in state))
    if save and rank() == 0:
        symcl.save_parameters(save, state)
