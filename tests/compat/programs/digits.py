"""Handwritten 8 x 8 digits, for the programs beside this file."""

import numpy as np
from sklearn.datasets import load_digits

_images, _labels = load_digits(return_X_y=True)
_order = np.random.default_rng(0).permutation(len(_labels))
_images, _labels = (_images[_order] / 16).astype("float32"), _labels[_order].astype("int32")

BATCH = 50
SHAPES = {"dense": (64,), "conv": (1, 8, 8), "recurrent": (8, 8)}  # a recurrent net reads the rows in turn


def split(kind):
    """Training images and labels, then held-out ones."""
    images = _images.reshape(-1, *SHAPES[kind])
    return images[:1400], _labels[:1400], images[1400:1750], _labels[1400:1750]
