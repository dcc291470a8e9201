"""The eigenpairs of a compact self-adjoint operator H, to the accuracy that (I + H)^-1 needs.

`mass` is the inner product. Both routes keep the eigenvalues beyond half the tolerance in size. What they
leave out changes every quadratic form of (I + H)^-1 by at most the tolerance, relatively.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import scipy.linalg
from mpi4py import MPI

from infdim_bayes.errors import SolveError
from infdim_bayes.linalg.blocks import Block, Operator, slices
from infdim_bayes.runtime.checks import Array
from infdim_bayes.runtime.collectives import on_root
from infdim_bayes.runtime.stored_names import stored_as

BLOCK_WIDTH = 16
"""The number of random probes, and so the width of Lanczos's blocks. Wider ones need more solves, each cheaper."""
STIFF = 1e8
"""Beside a larger eigenvalue, rounding errors in a Gram or Lanczos matrix reach the eigenvalues that matter."""
ROWS_AT_ONCE = 2048
"""Columns are combined in their own memory by so many rows, which the processor's cache holds. It is by judgement."""


@stored_as("Spectrum", "values", "vectors", "log_det", "effective_dimension", "log_det_error", "left_out")
@dataclass(frozen=True)
class Spectrum:
    """The kept eigenpairs, and sums over all eigenvalues, kept or not."""

    values: Array  # descending
    vectors: Block  # orthonormal
    log_det: float  # the sum of log(1 + value)
    effective_dimension: float  # the sum of value / (1 + value)
    log_det_error: float = 0.0  # the standard error, where the tail is estimated
    left_out: float = (
        0.0  # the estimated trace of what a budget or the memory left out, which the sums above lack
    )


@stored_as("Krylov", "basis", "matrix", "done", "products", "locked")
@dataclass(frozen=True)
class Krylov:
    """An orthonormal `basis` whose first `done` vectors satisfy H basis[:done] = basis @ matrix."""

    basis: Block
    matrix: Array
    done: int
    products: int
    locked: Spectrum | None = None  # huge eigenpairs that were found earlier, and are deflated from H


def gram(block: Block, mass: Operator, out: Array | None = None) -> Array:
    """Return the Gram matrix, which has the inner products of all columns. It is written to `out`, if that is given."""
    matrix = np.empty((block.width, block.width)) if out is None else out
    for part in slices(block.width, max(64, min(block.width // 8, 256))):
        columns, width = block[part.start :].pair(mass(block[part])), part.stop - part.start
        columns[:width] = np.tril(columns[:width]) + np.tril(columns[:width], -1).T
        matrix[part.start :, part], matrix[part, part.start :] = columns, columns.T
    return matrix


def principal_axes(block: Block, mass: Operator, floor: float) -> tuple[Block, Array]:
    """Return orthonormal axes of the columns' span, and the sums of squares along them that are above `floor`."""
    squares, rotation = shared_eigh(block.space.comm, gram(block, mass))
    kept = squares > max(floor, 1e-10 * squares.max(initial=0.0))
    return block @ (rotation[:, kept] / np.sqrt(squares[kept])), squares[kept]


def axes_beyond(block: Block, basis: Block, mass: Operator, floor: float, most: int | None = None) -> Block:
    """Return the leading `principal_axes` of the columns' part that is orthogonal to an orthonormal `basis`."""
    for least in (floor, 0.25):  # the second pass removes what rounding left of the first
        if block.width:
            block = principal_axes(block - basis @ basis.pair(mass(block)), mass, least)[0][:most]
    return block


def factored_spectrum(
    factor: Block, mass: Operator, tolerance: float, max_rank: int | None, *, overwrite: bool = False
) -> Spectrum:
    """Return the complete spectrum of H = F F*, for F with few columns. The vectors may `overwrite` F."""
    comm = factor.space.comm
    values, rotation = shared_eigh(comm, gram(factor, mass))
    if is_stiff := values[0] > STIFF:
        # The Gram matrix has lost the small eigenvalues. That of the rotated columns is graded, and has not.
        factor = _combined(factor, rotation, overwrite)
        graded = gram(factor, mass)
        lengths = np.sqrt(np.maximum(graded.diagonal(), np.finfo(float).tiny))
        squares, axes = shared_eigh(comm, graded / lengths / lengths[:, None])
        root = np.sqrt(np.maximum(squares, 0.0))[:, None] * axes.T * lengths
        _, singular, rows = on_root(comm, lambda: tuple(np.linalg.svd(root)))
        values, rotation = singular**2, rows.T
    values = np.maximum(values, 0.0)
    _require_resolution(values[0], tolerance)
    kept = kept_eigenvalues(values, tolerance, max_rank)
    vectors = _combined(factor, rotation[:, kept] / np.sqrt(values[kept]), overwrite or is_stiff)
    return Spectrum(
        values[kept],
        _reorthonormalized(vectors, mass) if is_stiff else vectors,
        float(np.log1p(values).sum()),
        float(np.sum(values / (1 + values))),
    )


def _combined(block: Block, coefficients: Array, overwrite: bool) -> Block:
    """Return `block @ coefficients`. It may `overwrite` the block, unless much of that memory would then lie idle."""
    width = coefficients.shape[1]
    if not overwrite or width < 0.75 * block.width:
        return block @ coefficients
    for rows in slices(len(block.array), ROWS_AT_ONCE):
        block.array[rows, :width] = (coefficients.T @ block.array[rows].T).T
    return block[:width]


def _reorthonormalized(vectors: Block, mass: Operator) -> Block:
    """Return the Cholesky QR of vectors that are nearly orthonormal, with the stiffest first, in their memory.

    A trace of a stiff vector in a later one would outweigh the tiny variance along it.
    """
    matrix = gram(vectors, mass)
    inverse = on_root(
        vectors.space.comm,
        lambda: scipy.linalg.solve_triangular(scipy.linalg.cholesky(matrix), np.eye(len(matrix))),
    )
    return _combined(vectors, inverse, overwrite=True)


def _require_resolution(largest: float, tolerance: float) -> None:
    """Refuse an eigenvalue that is too large for double precision.

    Rounding leaves 1e-15 of a stiff direction in the other vectors, and the variance feels the square of that.
    """
    if largest * 1e-26 > max(tolerance, 1e-4):
        raise SolveError(
            f"the data are too precise for double precision: they fix one direction {largest**0.5:.0e} times "
            "more tightly than the prior does. Use a larger noise std or a narrower prior; for an exact "
            "constraint, 1e-8 of the signal serves"
        )


def krylov_spectrum(
    apply: Operator,
    mass: Operator,
    noise: Callable[[range], Block],
    tolerance: float,
    max_rank: int | None,
    proceed: Callable[[Krylov, float], bool],
    earlier: Krylov | None = None,
) -> Spectrum | None:
    """Return the spectrum by block Lanczos, with the space grown until fresh random probes find nothing more.

    Args:
        apply: Takes `mass(z)` to H z.
        noise: Gives numbered dual vectors whose covariance is `mass`.
        proceed: Is shown the state, which a later call takes as `earlier`, and the size of what is unresolved.
            If it answers no, the result is None.
    """
    nothing = noise(range(0)).space.zeros(0)
    lanczos, checked = _Lanczos(apply, mass, earlier or Krylov(nothing, np.zeros((0, 0)), 0, 0), tolerance), 0
    while True:
        while (unresolved := lanczos.unresolved()) >= max(tolerance / 6, lanczos.rounding):
            if not proceed(lanczos.state, unresolved):
                return None
            lanczos.advance()
            if max_rank is not None and lanczos.done > max(max_rank, 1.3 * checked):
                kept_eigenvalues(lanczos.spectrum_so_far(), tolerance, max_rank)
                checked = lanczos.done
        if lanczos.rounding:
            lanczos = _Lanczos(apply, mass, lanczos.deflated(), tolerance)
            continue
        before = lanczos.done
        log_det, dimension, error = lanczos.probe(
            noise(range(lanczos.products, lanczos.products + BLOCK_WIDTH))
        )
        lanczos.advance()
        fresh = np.linalg.eigvalsh(lanczos.matrix[before : lanczos.done, before:])
        if np.abs(fresh).max(initial=0) < tolerance / 2:
            break
    values, rotation = lanczos.ritz()
    kept = kept_eigenvalues(lanczos.spectrum_so_far(), tolerance, max_rank)
    kept = kept[len(kept) - len(values) :]
    vectors = lanczos.basis[: lanczos.done] @ rotation[:, kept]
    return _union(lanczos.locked, Spectrum(values[kept], vectors, log_det, dimension, error), mass)


def _union(stiff: Spectrum | None, rest: Spectrum, mass: Operator) -> Spectrum:
    """Return the spectrum of a sum of two operators whose ranges are orthogonal."""
    if stiff is None:
        return rest
    values = np.concatenate([stiff.values, rest.values])
    order = np.argsort(-values, kind="stable")
    return replace(
        rest,
        values=values[order],
        vectors=_reorthonormalized(Block.join([stiff.vectors, rest.vectors])[order], mass),
        log_det=stiff.log_det + rest.log_det,
        effective_dimension=stiff.effective_dimension + rest.effective_dimension,
    )


def nystrom_factor(tests: Block, images: Block, shift: float) -> Block:
    """Return F such that F F* agrees with a positive semidefinite H on the dual `tests`, and nowhere exceeds H.

    The tests have components of order 1. A small `shift` lowers each eigenvalue by about as much, and keeps a test
    in the null space of H from magnifying its rounding errors.
    """
    core = tests.pair(images)
    diagonal = np.maximum(core.diagonal(), 0.0)
    # Of the two values for an entry, the one from the smaller image has the smaller rounding error.
    core = np.where(diagonal[:, None] > diagonal, core, core.T)
    sizes = np.sqrt(diagonal + shift)
    scaled = ((core + core.T) / 2 + shift * np.eye(len(core))) / (sizes * sizes[:, None])
    squares, axes = shared_eigh(tests.space.comm, scaled)
    kept = squares > 1e-12
    return images @ (axes[:, kept] / np.sqrt(squares[kept]) / sizes[:, None])


def spectrum_below(krylov: Krylov, mass: Operator, tolerance: float) -> Spectrum:
    """Return the spectrum of Nystrom's approximation on a Krylov space, for a positive semidefinite H."""
    comm, done = krylov.basis.space.comm, krylov.done
    shift = max(tolerance / 1000, 1e-13 * np.abs(krylov.matrix).max(initial=0.0))
    values, rotation = shared_eigh(comm, (krylov.matrix[:done] + krylov.matrix[:done].T) / 2)
    factor = krylov.matrix @ (rotation / np.sqrt(np.maximum(values, 0.0) + shift))
    values, axes = shared_eigh(comm, factor @ factor.T)
    values, kept = np.maximum(values, 0.0), values > tolerance / 2
    sums = float(np.log1p(values).sum()), float(np.sum(values / (1 + values)))
    return _union(krylov.locked, Spectrum(values[kept], krylov.basis @ axes[:, kept], *sums), mass)


class _Lanczos:
    """A `Krylov` space that grows.

    Its matrix has errors of 1e-14 of the largest eigenvalue. Where those would pass the tolerance, the largest
    eigenpairs are converged and locked, and a new space is grown for the operator without them.
    """

    def __init__(self, apply: Operator, mass: Operator, state: Krylov, tolerance: float) -> None:
        self._apply, self._mass, self._tolerance = apply, mass, tolerance
        self._store = self.basis = state.basis
        self.matrix, self.done, self.products = state.matrix, state.done, state.products
        self.locked = state.locked
        self._largest = float(np.abs(self.matrix).max(initial=0.0))
        self._ritz: tuple[Array, Array] = np.zeros(0), np.zeros((0, 0))

    @property
    def state(self) -> Krylov:
        return Krylov(self.basis, self.matrix, self.done, self.products, self.locked)

    @property
    def rounding(self) -> float:
        """The error of the matrix if it matters, and otherwise zero."""
        return 1e-14 * self._largest if self._largest > max(STIFF, 1e12 * self._tolerance) else 0.0

    def deflated(self) -> Krylov:
        """Return an empty space, with the eigenpairs within six decades of the largest locked."""
        values, rotation = self.ritz()
        _require_resolution(values[0], self._tolerance)
        count = int(np.sum(values > 1e-6 * values[0]))
        values, vectors = values[:count], self.basis[: self.done] @ rotation[:, :count]
        found = Spectrum(values, vectors, float(np.log1p(values).sum()), float(np.sum(values / (1 + values))))
        locked = _union(self.locked, found, self._mass)
        return Krylov(vectors[:0], np.zeros((0, 0)), 0, self.products, locked)

    def spectrum_so_far(self) -> Array:
        """Return the locked eigenvalues, and then the Ritz values, with zero for those that rounding hides."""
        values = self.ritz()[0]
        values = np.where(np.abs(values) > 100 * self.rounding, values, 0.0)
        return values if self.locked is None else np.concatenate([self.locked.values, values])

    def advance(self) -> None:
        """Apply H to the basis vectors that it has not met, and add what is new in the images."""
        fresh = self.basis[self.done :]
        if not fresh.width:
            return
        images, old = self._images(self._mass(fresh)), self.basis.width
        floor = self._floor(images)
        # By symmetry, all but rounding errors lie along the block itself and the vectors that it is coupled to.
        first = np.flatnonzero(self.matrix[self.done :].any(axis=0)).min(initial=self.done)
        nearby = self.basis[first:].pair(self._mass(images))
        images = images - self.basis[first:] @ nearby
        along = self._extend(images, floor)
        along[first:] += nearby
        columns = np.vstack([along, self.basis[old:].pair(self._mass(images))])
        self._largest = max(self._largest, float(np.abs(columns).max()))
        self.matrix = np.hstack([self.matrix, columns])
        self.done += fresh.width

    def unresolved(self) -> float:
        """Return the norm of the coupling between the vectors that H has met and the rest."""
        coupling = self.matrix[self.done :]
        return float(np.sqrt(np.linalg.eigvalsh(coupling @ coupling.T).max(initial=0.0)))

    def probe(self, noise: Block) -> tuple[float, float, float]:
        """Add the images of random vectors, and estimate from them the sums that `Spectrum` holds.

        Beyond the basis H is small, so a second-order expansion serves, with Hutchinson's estimates of
        that part's trace and squared Frobenius norm.
        """
        log_det, dimension = on_root(noise.space.comm, self._sums) if self.done else (0.0, 0.0)
        known = self.basis[: self.done]
        noise = noise - self._mass(known @ known.pair(noise))
        images = self._project(self._images(noise), known)[0]
        traces = images.pair_columns(noise)
        square = images.pair_columns(self._mass(images)).mean()
        self._extend(images, self._floor(images))
        log_det, dimension = log_det + traces.mean() - square / 2, dimension + traces.mean() - square
        return float(log_det), float(dimension), float(np.sqrt(2 * square / noise.width))

    def _sums(self) -> tuple[float, float]:
        """Return the sums that `Spectrum` holds, within the basis and to second order in its coupling to the rest."""
        shifted = self._square() + np.eye(self.done)
        root, status = scipy.linalg.lapack.dpotrf(shifted, lower=True)
        if status:
            raise _indefinite(np.linalg.eigvalsh(shifted)[0] - 1)
        inverse = scipy.linalg.lapack.dtrtri(root, lower=True)[0]
        couplings = inverse @ self.matrix[self.done :].T
        leak = np.sum(couplings**2)
        dimension = self.done - np.sum(inverse**2) - np.sum((inverse.T @ couplings) ** 2)
        return 2 * np.log(root.diagonal()).sum() - leak, dimension - leak

    def _square(self) -> Array:
        square = self.matrix[: self.done]
        return (square + square.T) / 2

    def ritz(self) -> tuple[Array, Array]:
        """Return the Ritz values, and their vectors' coefficients."""
        if len(self._ritz[0]) != self.done:
            self._ritz = shared_eigh(self.basis.space.comm, self._square())
        if self.done and (least := self._ritz[0][-1]) <= -1 - 1e6 * self.rounding:
            raise _indefinite(least)
        return self._ritz

    def _images(self, duals: Block) -> Block:
        self.products += duals.width
        if self.locked is not None:
            for _ in range(2):
                duals = duals - self._mass(self.locked.vectors @ self.locked.vectors.pair(duals))
        images = Block.join([self._apply(duals[part]) for part in slices(duals.width)])
        return self._unlocked(images)

    def _unlocked(self, block: Block) -> Block:
        """Remove the parts along the locked vectors."""
        if self.locked is None:
            return block
        return block - self.locked.vectors @ self.locked.vectors.pair(self._mass(block))

    def _project(self, block: Block, basis: Block) -> tuple[Block, Array]:
        """Remove the parts along the locked vectors and the `basis`. Return the rest, and the latter's coefficients."""
        block = self._unlocked(block)
        along = basis.pair(self._mass(block))
        return block - basis @ along, along

    def _floor(self, images: Block) -> float:
        """Return the squared length below which what is new in these images is negligible, or mere rounding."""
        return max((1e-3 * self._tolerance) ** 2, 1e-28 * images.pair_columns(self._mass(images)).max())

    def _extend(self, block: Block, floor: float) -> Array:
        """Add the span of `block`, and return its coefficients in the basis as that was.

        A Gram matrix resolves few digits, so each pass takes the longest part. That is projected a second time only
        if the first has cancelled digits, since each projection reads the whole basis twice.
        """
        space = block.space
        limit = min(
            self.basis.width + block.width, space.size - (len(self.locked.values) if self.locked else 0)
        )
        block, coefficients = self._project(block, self.basis)
        along = coefficients
        while self.basis.width < limit:
            squares, axes = shared_eigh(space.comm, gram(block, self._mass))
            count = min(np.sum(squares > max(floor, 1e-10 * squares[0])), limit - self.basis.width)
            if not count:
                break
            new, least = block @ (axes[:, :count] / np.sqrt(squares[:count])), squares[count - 1]
            if self.locked or least < max(np.sum(along**2), 1e-3 * squares[0]):
                new = self._project(new, self.basis)[0]
            squares, axes = shared_eigh(space.comm, gram(new, self._mass))
            if sound := np.sum(squares > 0.25):  # else rounding had left them inside the basis
                self._append(new @ (axes[:, :sound] / np.sqrt(squares[:sound])))
            if self.basis.width < limit:
                block, along = self._project(block, self.basis)
        return coefficients

    def _append(self, new: Block) -> None:
        old, width = self.basis.width, self.basis.width + new.width
        if width > self._store.width:
            self._store = new.space.zeros(2 * width)
            self._store.array[:, :old] = self.basis.array
        self._store.array[:, old:width] = new.array
        self.basis = self._store[:width]
        self.matrix = np.vstack([self.matrix, np.zeros((new.width, self.matrix.shape[1]))])


def _indefinite(least: float) -> SolveError:
    return SolveError(
        f"the Hessian is not positive definite here (an eigenvalue is {least:.3g}, below -1), so "
        "this point is no minimum and has no Laplace approximation; pass another start"
    )


def shared_eigh(comm: MPI.Comm, matrix: Array) -> tuple[Array, Array]:
    """Return the eigenpairs in descending order. One rank computes them, so that all have the same signs."""
    values, vectors = on_root(comm, lambda: tuple(np.linalg.eigh(matrix)))
    return values[::-1].copy(), vectors[:, ::-1].copy()


def kept_eigenvalues(values: Array, tolerance: float, max_rank: int | None) -> np.ndarray:
    """Return whether each eigenvalue is needed, or raise `SolveError` if more than `max_rank` are."""
    kept = np.abs(values) > tolerance / 2
    if max_rank is not None and kept.sum() > max_rank:
        left = values[np.argsort(-np.abs(values))][max_rank : kept.sum()]
        raise SolveError(
            f"max_rank={max_rank} leaves out at least {len(left)} eigenvalues that tolerance={tolerance:g} "
            f"needs. The largest of them is about {left[0]:.4g}, so the variance in its direction would be wrong "
            f"by a factor of {1 + left[0]:.4g}. Raise max_rank, or leave it out"
        )
    return kept
