"""Linear algebra on stacks of matrices: the `linalg` extension of the array API standard.

>>> import pullback as pb
>>> pb.grad(pb.linalg.det)([[1.0, 2.0], [2.0, 4.0]]).numpy().round(4).tolist()
[[4.0, -2.0], [-2.0, 1.0]]
"""

from numpy.linalg import LinAlgError

from pullback.linalg.determinant import det, slogdet
from pullback.linalg.eigen import eig, eigh, eigvals, eigvalsh
from pullback.linalg.norms import matrix_norm, vector_norm
from pullback.linalg.products import cross, diagonal, matrix_power, outer, trace
from pullback.linalg.pseudoinverse import matrix_rank, pinv
from pullback.linalg.singular import svd, svdvals
from pullback.linalg.systems import inv, solve
from pullback.linalg.triangular import cholesky, qr
from pullback.ops.einsum import tensordot, vecdot
from pullback.ops.matmul import matmul
from pullback.ops.shape import matrix_transpose

__all__ = [
    "LinAlgError",
    "cholesky",
    "cross",
    "det",
    "diagonal",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "inv",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "svd",
    "svdvals",
    "tensordot",
    "trace",
    "vecdot",
    "vector_norm",
]
