"""Optimizers."""

from pullback.optim.base import Optimizer
from pullback.optim.rules import SGD, Adam

__all__ = ["SGD", "Adam", "Optimizer"]
