"""Train a LeNet-style network on scikit-learn's handwritten digits, on the default device.

SYMCL_FLAGS=device=opencl0:0 python examples/lenet_digits.py
"""

import argparse
import time

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import tqdm

import symcl
import symcl.tensor as T
from symcl import optim
from symcl.tensor.shared_randomstreams import RandomStreams
from symcl.tensor.signal.pool import pool_2d

BATCH = 48


def make_layer(generator, name, shape):
    """Weights of the shape (outputs, inputs, ...), and a bias for each output."""
    weights = generator.standard_normal(shape) * np.sqrt(2 / np.prod(shape[1:]))
    bias = np.zeros(shape[0], "float32")
    return symcl.shared(weights.astype("float32"), f"{name}.weights"), symcl.shared(bias, f"{name}.bias")


def network(layers, images, streams=None):
    """Class probabilities for (batch, 1, 8, 8) images. With random streams, half the hidden units drop out."""
    *convolutions, (w1, b1), (w2, b2) = layers
    x = images
    for filters, bias in convolutions:
        x = T.nnet.conv2d(x, filters, border_mode="half") + bias.dimshuffle(0, "x", "x")
        x = pool_2d(T.nnet.relu(x), (2, 2), ignore_border=True)
    x = T.nnet.relu(T.dot(x.flatten(2), w1.T) + b1)
    if streams is not None:
        x = 2 * x * streams.binomial(x.shape, p=0.5, dtype="float32")
    return T.nnet.softmax(T.dot(x, w2.T) + b2)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=20, help="passes over the training set (default: 20)")
    parser.add_argument("--seed", type=int, default=0, help="of the split, the weights and the order (default: 0)")
    parser.add_argument("--profile", action="store_true", help="also show where a training step spends its time")
    options = parser.parse_args()
    symcl.config.floatX = "float32"
    start, generator = time.perf_counter(), np.random.default_rng(options.seed)

    digits = load_digits()
    pixels = (digits.images[:, None] / 16).astype("float32")
    train_x, test_x, train_y, test_y = train_test_split(
        pixels, digits.target.astype("int32"), test_size=0.25, stratify=digits.target, random_state=options.seed
    )

    shapes = {"conv1": (16, 1, 3, 3), "conv2": (32, 16, 3, 3), "hidden": (128, 128), "output": (10, 128)}
    layers = [make_layer(generator, name, shape) for name, shape in shapes.items()]
    x, y, rate = T.tensor4("x"), T.ivector("y"), T.scalar("rate")
    loss = T.nnet.categorical_crossentropy(network(layers, x, RandomStreams(options.seed)), y).mean()
    updates = optim.adamw(loss, [parameter for layer in layers for parameter in layer], rate)
    train = symcl.function([x, y, rate], loss, updates=updates, name="train", profile=options.profile or None)
    predict = symcl.function([x], network(layers, x).argmax(axis=1))

    print(f"Training on {len(train_x)} digits with device {symcl.get_device()}. The first step compiles.")
    batches = len(train_x) // BATCH
    steps = options.epochs * batches
    # The first step compiles, so a rate or an estimate of the time left would mislead.
    with tqdm(range(steps), bar_format="{l_bar}{bar}| step {n}/{total}{postfix}") as progress:
        for step in progress:
            if step % batches == 0:
                order = generator.permutation(len(train_x))[: batches * BATCH].reshape(batches, BATCH)
            chosen = order[step % batches]
            value = train(train_x[chosen], train_y[chosen], 0.01 * (1 - step / steps))
            progress.set_postfix(loss=f"{value:.3f}", refresh=False)

    accuracy = np.mean(predict(test_x) == test_y)
    print(f"Held-out accuracy: {accuracy:.2%} on {len(test_x)} digits, after {time.perf_counter() - start:.0f} s")
    if options.profile:
        print(train.profile)


if __name__ == "__main__":
    main()
