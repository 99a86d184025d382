"""torch.compile's graphs that train: PyTorch drives the loop, and mpc runs both passes."""

from ._graph import DifferentiableGraph
from ._mode import call_obstacle, has_sparse_gradient, trains

__all__ = ["DifferentiableGraph", "call_obstacle", "has_sparse_gradient", "trains"]
