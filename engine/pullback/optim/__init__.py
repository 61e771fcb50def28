"""Optimizers, schedules for their learning rate, gradient clipping and loss scaling."""

from pullback.optim import schedules
from pullback.optim.base import Optimizer
from pullback.optim.clipping import clip_by_global_norm, clip_by_value, global_norm
from pullback.optim.loss_scaling import LossScaling
from pullback.optim.optimizers import SGD, Adagrad, Adam, AdamW, RMSprop
from pullback.optim.rows import write_rows

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "LossScaling",
    "Optimizer",
    "RMSprop",
    "clip_by_global_norm",
    "clip_by_value",
    "global_norm",
    "schedules",
    "write_rows",
]
