"""An ordinary Keras program. It trains the kind of net that its argument names, and prints a report."""

import json
import sys

import digits
import keras
import numpy as np
from keras import layers

kind = sys.argv[1]
np.random.seed(0)
train_x, train_y, test_x, test_y = digits.split(kind)

if kind == "dense":
    hidden = [layers.Dense(64, input_shape=(64,)), layers.BatchNormalization(momentum=0.9), layers.Activation("relu")]
elif kind == "conv":
    train_x, test_x = (x.transpose(0, 2, 3, 1) for x in (train_x, test_x))
    hidden = [
        layers.Conv2D(16, 3, padding="same", activation="relu", input_shape=(8, 8, 1)),
        layers.MaxPooling2D(),
        layers.Dropout(0.2),
        layers.Flatten(),
    ]
else:
    hidden = [layers.LSTM(32, input_shape=(8, 8))]
model = keras.Sequential([*hidden, layers.Dense(10, activation="softmax")])
model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", metrics=["accuracy"])
history = model.fit(
    train_x, train_y, digits.BATCH, epochs=10, verbose=0, callbacks=[keras.callbacks.ReduceLROnPlateau("loss")]
)

accuracy = float(np.mean(model.predict(test_x, digits.BATCH).argmax(1) == test_y))
device = str(model.train_function.function.device)
print(json.dumps({"losses": list(map(float, history.history["loss"])), "accuracy": accuracy, "device": device}))
