"""Weighted ridge regression with masked targets, and its cross-validation from Gram matrices that are computed once."""

import torch
from torch import Tensor

from ._deadline import NO_DEADLINE, Deadline

ALWAYS_FITTED = -1
_ROWS_PER_CHUNK = 4096
_MAX_ITERATIONS = 60
_RESIDUAL_TOLERANCE = 1e-4


class RidgeProblem:
    """Rows of `features` with `weights`. Each belongs to one of `folds`, or is ALWAYS_FITTED and never validated."""

    def __init__(self, features: Tensor, weights: Tensor, folds: Tensor, deadline: Deadline = NO_DEADLINE) -> None:
        self._features = features
        self._weights = weights
        self._deadline = deadline
        self._fold_rows = {fold: (folds == fold).nonzero()[:, 0] for fold in folds.unique().tolist()}
        self._grams = {fold: self._multiply(rows, features) for fold, rows in self._fold_rows.items()}
        self._moments: dict[int, Tensor] = {}
        self._is_masked = torch.zeros(len(features), 0, dtype=torch.bool)

    def _multiply(self, rows: Tensor, values: Tensor) -> Tensor:
        """Return the weighted sum over `rows` of the outer products of features and `values`, in float64."""
        total = torch.zeros(self._features.shape[1], values.shape[1], dtype=torch.float64)
        for chunk in rows.split(_ROWS_PER_CHUNK):
            self._deadline.check()
            total += (self._features[chunk] * self._weights[chunk, None]).T @ values[chunk]
        return total

    def set_targets(self, targets: Tensor) -> None:
        """Set the targets, (rows, classes), where NaN is masked."""
        self._is_masked = targets.isnan()
        known_targets = targets.nan_to_num(0.0)
        self._moments = {fold: self._multiply(rows, known_targets) for fold, rows in self._fold_rows.items()}

    def solve(self, penalty: float, held_out_fold: int | None = None, *, is_exact: bool = True) -> Tensor:
        """Return the coefficients, (features, classes). Without `is_exact`, a masked target counts as 0."""
        self._deadline.check()
        fitted_folds = [fold for fold in self._fold_rows if fold != held_out_fold]
        gram = penalty * torch.eye(self._features.shape[1], dtype=torch.float64)
        moments = torch.zeros(len(gram), self._is_masked.shape[1], dtype=torch.float64)
        masked_rows = [torch.zeros(0, dtype=torch.int64)]
        for fold in fitted_folds:
            gram += self._grams[fold]
            moments += self._moments[fold]
            rows = self._fold_rows[fold]
            masked_rows.append(rows[self._is_masked[rows].any(dim=1)])
        factor = torch.linalg.cholesky(gram)
        if is_exact and any(len(rows) for rows in masked_rows):
            return self._solve_masked(gram, factor, moments, torch.cat(masked_rows)).float()
        return torch.cholesky_solve(moments, factor).float()

    def _solve_masked(self, gram: Tensor, factor: Tensor, moments: Tensor, masked_rows: Tensor) -> Tensor:
        """Solve by conjugate gradients, for all classes at once. Each class's Gram matrix lacks its masked rows."""

        def apply_class_grams(coefficients: Tensor) -> Tensor:
            product = gram @ coefficients
            for chunk in masked_rows.split(_ROWS_PER_CHUNK):
                self._deadline.check()
                features = self._features[chunk]
                predictions = (features @ coefficients.float()).mul_(self._weights[chunk, None])
                product -= features.T @ predictions.mul_(self._is_masked[chunk])
            return product

        solution = torch.zeros_like(moments)
        residual = moments.clone()
        direction = torch.cholesky_solve(residual, factor)
        norm = (residual * direction).sum(dim=0)
        final_norm = _RESIDUAL_TOLERANCE**2 * norm
        for _ in range(_MAX_ITERATIONS):
            is_active = norm > final_norm
            if not is_active.any():
                break
            product = apply_class_grams(direction)
            step = torch.where(is_active, norm / (direction * product).sum(dim=0), 0)
            solution += step * direction
            residual -= step * product
            preconditioned = torch.cholesky_solve(residual, factor)
            previous_norm = norm
            norm = (residual * preconditioned).sum(dim=0)
            direction = preconditioned + torch.where(is_active, norm / previous_norm, 0) * direction
        return solution

    def predict_out_of_fold(self, penalty: float, is_requested: Tensor, *, is_exact: bool = True) -> Tensor:
        """Return the predictions for the rows in the mask `is_requested`, each from the fit without its fold."""
        predictions = torch.zeros(int(is_requested.sum()), self._is_masked.shape[1])
        output_rows = is_requested.cumsum(dim=0) - 1
        for fold, rows in self._fold_rows.items():
            if is_requested[rows].any():
                coefficients = self.solve(penalty, fold, is_exact=is_exact)
                for chunk in rows[is_requested[rows]].split(_ROWS_PER_CHUNK):
                    predictions[output_rows[chunk]] = self._features[chunk] @ coefficients
        return predictions
