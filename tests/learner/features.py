"""Made-up features of twelve kinds."""

import numpy as np


def features(rng, kinds, noise=0.9):
    centres = np.random.default_rng(0).normal(size=(12, 48))
    return (centres[kinds] + noise * rng.normal(size=(len(kinds), 48))).astype(np.float32)


def look_alikes(rng, kinds):
    """The classes from 6 on are tight, and differ little from each other."""
    near = features(rng, np.full(len(kinds), 11), 0) + 0.3 * features(rng, kinds, 0.9)
    return np.where(kinds[:, None] < 6, features(rng, kinds), near)
