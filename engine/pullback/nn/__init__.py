"""The parts of neural networks. Images are NHWC, and filters HWIO."""

from pullback.nn.activation import leaky_relu, leaky_relu_bp, relu, sigmoid
from pullback.nn.conv import conv2d
from pullback.nn.dense import linear
from pullback.nn.loss import cross_entropy
from pullback.nn.pool import max_pool2d, max_pool2d_with_argmax

__all__ = [
    "conv2d",
    "cross_entropy",
    "leaky_relu",
    "leaky_relu_bp",
    "linear",
    "max_pool2d",
    "max_pool2d_with_argmax",
    "relu",
    "sigmoid",
]
