"""The head on a frozen network: logistic regression on a Gaussian kernel, with settings from inner folds."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import log_softmax, softmax
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import LogisticRegression
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GroupKFold
from sklearn.utils.class_weight import compute_sample_weight

# The first of each serves where there are too few slides to choose.
_SIZE_SHARES = 0.5, 0.0  # of the distance between two images. Sizes mislead where the magnification varies.
_INVERSE_PENALTIES = 100, 10, 1000
_INNER_FOLDS = 5
_MOST_LANDMARKS = 2000  # so that time and memory grow linearly with the images
_ABSENT = -30.0  # the logit of a class that there was no image of


@dataclass(frozen=True)
class Head:
    """The logits are `bias` plus `weights` times the likeness to each landmark: a training image's features."""

    mean: np.ndarray
    scale: np.ndarray
    landmarks: np.ndarray
    weights: np.ndarray
    bias: np.ndarray

    def likeness(self, features: np.ndarray) -> np.ndarray:
        """Returns the kernel as (image, landmark): 1 for the same image, and about 0.37 for a usual pair."""
        return rbf_kernel(_scaled(features, self.mean, self.scale), self.landmarks, gamma=1)

    def probabilities(self, likeness: np.ndarray) -> np.ndarray:
        return softmax(likeness @ self.weights + self.bias, axis=1)


def fit_head(
    features: np.ndarray, widths: Sequence[int], labels: np.ndarray, slides: np.ndarray, classes: int, seed: int
) -> Head:
    """Returns the head whose settings have the least loss on slides that inner folds leave out."""
    mean = np.ma.masked_invalid(features.astype(float)).mean(axis=0).filled(0)
    deviation = np.sqrt(np.mean(_scaled(features, mean, np.ones(1)) ** 2, axis=0))
    count = min(_INNER_FOLDS, len(set(slides)))
    folds = list(GroupKFold(count).split(features, groups=slides)) if count > 1 else []
    importance = compute_sample_weight("balanced", labels)
    candidates = []
    for share in _SIZE_SHARES:
        scale = _scale_of(deviation, widths, share)
        kernel = Nystroem(gamma=1, n_components=min(len(labels), _MOST_LANDMARKS), random_state=seed % 2**32)
        mapped = kernel.fit_transform(_scaled(features, mean, scale))
        for inverse_penalty in _INVERSE_PENALTIES:
            loss = 0.0
            for train, val in folds:
                weights, bias = _regress(mapped[train], labels[train], classes, inverse_penalty)
                logs = log_softmax(mapped[val] @ weights + bias, axis=1)[np.arange(len(val)), labels[val]]
                loss -= (logs * importance[val])[np.isin(labels[val], labels[train])].sum()
            candidates.append((loss, scale, kernel, mapped, inverse_penalty))
    _, scale, kernel, mapped, inverse_penalty = min(candidates, key=lambda candidate: candidate[0])
    weights, bias = _regress(mapped, labels, classes, inverse_penalty)
    return Head(mean, scale, kernel.components_, kernel.normalization_.T @ weights, bias)


def _scaled(features: np.ndarray, mean: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Returns the features centred and scaled. One that is unknown counts as the mean."""
    return np.nan_to_num((features - mean) * scale)


def _scale_of(deviation: np.ndarray, widths: Sequence[int], size_share: float) -> np.ndarray:
    """Returns the factors that give two images a mean squared distance of 1, and each block its share of that.

    A feature that hardly varies is not raised to the level of the others, and one that never does is ignored.
    """
    shares = [*[(1 - size_share) / (len(widths) - 1)] * (len(widths) - 1), size_share]
    scales = []
    for block, share in zip(np.split(deviation, np.cumsum(widths)[:-1]), shares, strict=True):
        scale = np.divide(1, block + 0.1 * block.mean(), out=np.zeros_like(block), where=block > 1e-6)
        scales.append(scale * np.sqrt(share / max(2 * np.sum((scale * block) ** 2), 1e-12)))
    return np.concatenate(scales)


def _regress(
    inputs: np.ndarray, labels: np.ndarray, classes: int, inverse_penalty: float
) -> tuple[np.ndarray, np.ndarray]:
    """Returns weights and biases for all classes. Each counts as much as any other, however few images it has."""
    weights, bias, present = np.zeros((inputs.shape[1], classes)), np.full(classes, _ABSENT), np.unique(labels)
    bias[present] = 0
    if len(present) > 1:
        fitted = LogisticRegression(C=inverse_penalty, class_weight="balanced", max_iter=1000).fit(inputs, labels)
        learnt = present[-len(fitted.coef_) :]  # of two classes, the first one's logit stays 0
        weights[:, learnt], bias[learnt] = fitted.coef_.T, fitted.intercept_
    return weights, bias
