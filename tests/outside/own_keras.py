"""A Keras model as users write them, for `--network own_keras.py:build`."""

import keras
from keras import layers


def build():
    inner = keras.Sequential([layers.DepthwiseConv2D(3, padding="same"), layers.BatchNormalization(momentum=0.5)])
    images = keras.Input((32, 32, 3))
    x = layers.RandomFlip("horizontal")(layers.Rescaling(1 / 127.5, -1)(images))
    x = layers.MaxPooling2D()(layers.Conv2D(12, 3, activation="relu")(x))
    x = layers.Dropout(0.1)(layers.GlobalAveragePooling2D()(x + inner(x)))
    return keras.Model(images, layers.Dense(6, activation="softmax")(x))
