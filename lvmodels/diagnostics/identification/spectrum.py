"""The eigenvalues of the information on the printed scale."""

import numpy as np

from lvmodels.arrays import Floats


def printed_eigenvalues(information: Floats, jacobian: Floats, flat: Floats) -> Floats:
    """In descending order, with a zero for each ``flat`` direction.

    ``jacobian`` has a row for each coordinate of the printed scale. There may be more than the
    information has, as with rotated loadings, or fewer, if some are left out.
    """
    if not np.isfinite(information).all():
        return np.full(len(information), np.nan)
    firm = np.linalg.qr(flat, mode="complete")[0][:, flat.shape[1] :]
    curvatures, axes = np.linalg.eigh(firm.T @ information @ firm)
    # A root of the covariance keeps the digits that parameters in very different units need.
    root = jacobian @ firm @ axes / np.sqrt(np.maximum(np.abs(curvatures), 1e-300))
    moved, sizes, _ = np.linalg.svd(jacobian @ flat, full_matrices=False)
    moved = moved[:, sizes > 1e-6 * np.linalg.norm(moved.T @ jacobian, axis=1)]
    spreads = np.linalg.svd(root - moved @ (moved.T @ root), compute_uv=False)
    with np.errstate(divide="ignore"):
        eigenvalues = spreads[: len(jacobian) - moved.shape[1]][::-1] ** -2.0
    return np.append(eigenvalues, np.zeros(moved.shape[1]))
