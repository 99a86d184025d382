"""The rules and decompositions, by family. Importing a file enters its operators in the tables."""

from . import (  # noqa: F401
    attention,
    bags,
    creation,
    elementwise,
    experts,
    indexing,
    integers,
    layers,
    losses,
    norms,
    ordering,
    pooling,
    recurrent,
    reductions,
    resampling,
    sampling,
    special,
    statistics,
    strided,
    views,
)
