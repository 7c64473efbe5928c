"""An ordinary Lasagne program. It trains the kind of net that its argument names, and prints a report."""

import json
import pickle
import sys

import digits
import lasagne
import numpy as np
import theano
import theano.tensor as T
from lasagne import layers

kind = sys.argv[1]
np.random.seed(0)
train_x, train_y, test_x, test_y = digits.split(kind)

net = source = layers.InputLayer((None, *digits.SHAPES[kind]))
if kind == "dense":
    net = layers.DenseLayer(net, 64)
elif kind == "conv":
    net = layers.MaxPool2DLayer(layers.Conv2DLayer(net, 16, (3, 3)), (2, 2))
    net = layers.DenseLayer(layers.dropout(net, 0.2), 48)
else:
    net = layers.SliceLayer(layers.LSTMLayer(net, 32, grad_clipping=5.0), -1, 1)
net = layers.DenseLayer(net, 10, nonlinearity=lasagne.nonlinearities.softmax)

targets = T.ivector("targets")
loss = lasagne.objectives.categorical_crossentropy(layers.get_output(net), targets).mean()
updates = lasagne.updates.adam(loss, layers.get_all_params(net, trainable=True), learning_rate=0.01)
train = theano.function([source.input_var, targets], loss, updates=updates)
starts = range(0, len(train_y), digits.BATCH)
losses = [
    float(np.mean([train(train_x[i : i + digits.BATCH], train_y[i : i + digits.BATCH]) for i in starts]))
    for epoch in range(10)
]

source, net = pickle.loads(pickle.dumps((source, net)))
predict = theano.function([source.input_var], layers.get_output(net, deterministic=True).argmax(1))
accuracy = float(np.mean(predict(test_x) == test_y))
print(json.dumps({"losses": losses, "accuracy": accuracy, "device": str(train.device)}))
