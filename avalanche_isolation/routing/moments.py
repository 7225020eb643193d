"""Class statistics that add up: a count, a mean and a scatter matrix for each class.

A scatter matrix is kept as rows whose outer products add up to it. So adding samples,
taking them out and joining classes only collect rows, and are exact. Only
:meth:`Moments.compact` loses something: which class the minor directions came from.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

#: In place of a class, for a row that all classes share.
SHARED = -1
_NEGLIGIBLE = 1e-5  # Of the largest eigenvalue. Rounding leaves as much.


@dataclass(frozen=True)
class Moments:
    """The first two moments of each class's features, on the CPU.

    :param classes: Their ids, in ascending order.
    :param rows: The scatter about the means is the sum of their outer products.
    :param owners: The class of each row, or :data:`SHARED`.
    :param signs: -1 for a row whose product is subtracted, and otherwise 1.
    :param rest: The diagonal of the shared scatter that no row holds.
    """

    classes: Tensor
    counts: Tensor
    means: Tensor
    rows: Tensor
    owners: Tensor
    signs: Tensor
    rest: Tensor

    @classmethod
    def of(cls, features: Tensor, classes: Tensor) -> Moments:
        """The moments of some samples."""
        ones, rest = (
            features.new_ones(len(classes)),
            features.new_zeros(features.shape[1]),
        )
        none = cls(
            classes, ones.long(), features, features[:0], classes[:0], ones[:0], rest
        )
        return none._joined()

    def __add__(self, other: Moments) -> Moments:
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        both = Moments(*map(torch.cat, pairs))
        return replace(both, rest=self.rest + other.rest)._joined()

    def __sub__(self, other: Moments) -> Moments:
        """Take out samples that were added before."""
        left = self + replace(other, counts=-other.counts, signs=-other.signs)
        return left if len(left.classes) else Moments.of(left.means, left.classes)

    def _joined(self) -> Moments:
        """Make one entry of those that have the same class, and drop the empty ones."""
        ids, places = self.classes.unique(return_inverse=True)
        counts = torch.zeros_like(ids).index_add_(0, places, self.counts)
        sums = self.means.new_zeros(len(ids), len(self.rest), dtype=torch.double)
        sums.index_add_(0, places, self.means.double() * self.counts[:, None])
        means = (sums / counts.clamp(min=1)[:, None]).float()
        # The scatter of a class includes that of its entries' means.
        split = ((places.bincount() > 1) & (counts > 0))[places]
        weights = self.counts[split].float()
        apart = (self.means[split] - means[places[split]]) * weights.abs().sqrt()[
            :, None
        ]
        owners, kept = torch.cat([self.owners, self.classes[split]]), counts > 0
        return Moments(
            ids[kept],
            counts[kept],
            means[kept],
            torch.cat([self.rows, apart]),
            owners.masked_fill(~torch.isin(owners, ids[kept]), SHARED),
            torch.cat([self.signs, weights.sign()]),
            self.rest,
        )

    @property
    def count(self) -> int:
        """The number of samples."""
        return int(self.counts.sum())

    @property
    def scatter(self) -> Tensor:
        """Each feature's sum of squares about the classes' means."""
        return (self.signs @ self.rows.square() + self.rest).clamp(min=0)

    def renumbered(self, ids: Mapping[int, int]) -> Moments:
        """Give the classes other ids. Equal ids join, and a class without one goes.

        Its part of the shared scatter cannot be told apart, so all of that shrinks.
        """
        gone = SHARED - 1

        def mapped(old: Tensor) -> Tensor:
            new = [SHARED if c == SHARED else ids.get(c, gone) for c in old.tolist()]
            return torch.tensor(new, dtype=torch.long)

        classes, owners = mapped(self.classes), mapped(self.owners)
        stay, kept = classes != gone, owners != gone
        share = int(self.counts[stay].sum()) / self.count
        rows = torch.where(owners[:, None] == SHARED, self.rows * share**0.5, self.rows)
        entries = classes[stay], self.counts[stay], self.means[stay]
        scatter = rows[kept], owners[kept], self.signs[kept], self.rest * share
        return Moments(*entries, *scatter)._joined()

    def compact(self, own_rank: int, shared_rank: int) -> Moments:
        """Keep each class's main axes, and pool what is left of all classes."""
        rows, owners = [], []
        shared = self.owners == SHARED
        pool, signs = [self.rows[shared]], [self.signs[shared]]
        for label, count in zip(
            self.classes.tolist(), self.counts.tolist(), strict=True
        ):
            own = self.owners == label
            axes, own_signs = _principal_axes(self.rows[own], self.signs[own])
            rank = min(own_rank, count - 1, int((own_signs > 0).sum()))
            rows.append(axes[:rank])
            owners += [label] * rank
            pool.append(axes[rank:])
            signs.append(own_signs[rank:])
        axes, pooled_signs = _principal_axes(torch.cat(pool), torch.cat(signs))
        axes = axes[pooled_signs > 0]
        rows.append(axes[:shared_rank])
        owners += [SHARED] * len(rows[-1])
        return replace(
            self,
            rows=torch.cat(rows),
            owners=torch.tensor(owners, dtype=torch.long),
            signs=torch.ones(len(owners)),
            rest=self.rest + axes[shared_rank:].square().sum(0),
        )

    def stored(self) -> dict[str, Any]:
        """Compact moments, as plain data and tensors."""
        return {
            "classes": self.classes,
            "counts": self.counts,
            "means": self.means,
            "rows": to_bytes(self.rows),
            "owners": self.owners.int(),
            "rest": self.rest,
        }

    @classmethod
    def from_stored(cls, saved: Mapping[str, Any]) -> Moments:
        """Undo :meth:`stored`."""
        rows = saved["rows"]["bytes"] * saved["rows"]["scales"]
        scatter = rows, saved["owners"].long(), torch.ones(len(rows)), saved["rest"]
        return cls(saved["classes"], saved["counts"], saved["means"], *scatter)


def to_bytes(rows: Tensor) -> dict[str, Tensor]:
    """Each row as bytes, and the scale by which they are multiplied."""
    scales = rows.abs().amax(1, keepdim=True).clamp(min=1e-20) / 127
    return {"bytes": (rows / scales).round().to(torch.int8), "scales": scales.float()}


def _principal_axes(rows: Tensor, signs: Tensor) -> tuple[Tensor, Tensor]:
    """Orthogonal rows and their signs that give the same scatter, largest first."""
    basis = None
    if len(rows) < rows.shape[1]:
        basis, factor = torch.linalg.qr(rows.T)
        rows = factor.T
    values, vectors = torch.linalg.eigh((rows.T @ (rows * signs[:, None])).double())
    if not len(values):
        return torch.zeros(0, len(basis)), signs  # type: ignore[arg-type]
    kept = (values.abs() > _NEGLIGIBLE * values.abs().max()).nonzero()[:, 0].flip(0)
    axes = (vectors[:, kept] * values[kept].abs().sqrt()).T.float()
    return axes if basis is None else axes @ basis.T, values[kept].sign().float()
