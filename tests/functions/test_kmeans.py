"""Cosine k-means against Lloyd's algorithm written out as loops."""

import jax
import numpy as np
import pytest

from ocl_jax.kmeans import cosine_kmeans
from tests.support import lowered_for


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def nearest(points, centroids):
    return np.array([np.argmax([point @ c for c in centroids]) for point in points])


def lloyd(points, centroids, rounds=20):
    points, centroids = unit(np.float64(points)), unit(np.float64(centroids))
    for _ in range(rounds):
        clusters = nearest(points, centroids)
        for k in range(len(centroids)):
            if (clusters == k).any():
                centroids[k] = unit(points[clusters == k].mean(axis=0))
    return centroids, nearest(points, centroids)


POINTS, CLUSTERS, WIDTH = 30, 4, 5
ALL, ALL_CENTROIDS = np.ones(POINTS, bool), np.ones(CLUSTERS, bool)
SOME = np.arange(POINTS) % 3 > 0
PROBE = np.random.default_rng(99).normal(size=(CLUSTERS, WIDTH))


def draw(seed):
    """Points of very different lengths, and centroids to start from."""
    rng = np.random.default_rng(seed)
    points = rng.normal(size=(POINTS, WIDTH)) * 10 ** rng.uniform(-2, 2, (POINTS, 1))
    return points, 3 * rng.normal(size=(CLUSTERS, WIDTH))


def run(points, start, rounds=20, mask=ALL, centroid_mask=ALL_CENTROIDS):
    return jax.device_get(
        cosine_kmeans(points, start, rounds=rounds, mask=mask, centroid_mask=centroid_mask)
    )


@jax.jit
@jax.grad
def probe_gradient(points, start, mask):
    return (cosine_kmeans(points, start, mask=mask)[0] * PROBE).sum()


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, equal_nan=False)


@pytest.mark.parametrize("rounds", [1, 2, 3, 20])
def test_each_round_is_one_of_lloyds(rounds):
    for seed in range(5):
        centroids, clusters = run(*draw(seed), rounds)
        expected, expected_clusters = lloyd(*draw(seed), rounds)
        assert_close(centroids, expected)
        np.testing.assert_array_equal(clusters, expected_clusters)


@pytest.mark.parametrize("junk", [1.0, np.inf, np.nan])
def test_masked_points_equal_removed_points(junk):
    points, start = draw(0)
    points[~SOME] = junk
    centroids, clusters = run(points, start, mask=SOME)
    expected, expected_clusters = lloyd(points[SOME], start)
    assert_close(centroids, expected)
    np.testing.assert_array_equal(clusters[SOME], expected_clusters)
    np.testing.assert_array_equal(clusters[~SOME], -1)


def test_masked_centroids_take_no_points_and_stay():
    points, start = draw(1)
    allowed = np.array([False, True, False, True])
    centroids, clusters = run(points, start, centroid_mask=allowed)
    expected, expected_clusters = lloyd(points, start[allowed])
    assert_close(centroids[allowed], expected)
    assert_close(centroids[~allowed], unit(start[~allowed]))
    np.testing.assert_array_equal(clusters, np.flatnonzero(allowed)[expected_clusters])


def test_empty_clusters_keep_their_centroids():
    point, start = np.array([0.0, 0.0, 4.0, 0.0, 3.0]), np.eye(CLUSTERS, WIDTH)
    centroids, clusters = run(np.tile(point, (POINTS, 1)), start)
    assert_close(centroids, [start[0], start[1], point / 5, start[3]])
    np.testing.assert_array_equal(clusters, 2)


@pytest.mark.parametrize(("fill", "mask"), [(0.0, ALL), (np.nan, ~ALL)], ids=["zero", "masked"])
def test_nothing_moves_without_a_direction_to_follow(fill, mask):
    points, start = np.full((POINTS, WIDTH), fill), draw(0)[1]
    assert_close(run(points, start, mask=mask)[0], unit(start))
    np.testing.assert_array_equal(probe_gradient(points, start, mask), 0)


def test_zero_points_do_not_pull_on_a_centroid():
    points, start = draw(2)
    points[~SOME] = 0
    assert_close(run(points, start)[0], lloyd(points[SOME], start)[0])
    assert_close(probe_gradient(points, start, ALL), probe_gradient(points, start, SOME))


def test_gradient_matches_finite_differences_and_skips_masked_points():
    points, start = draw(3)
    step = 1e-6 * points * np.random.default_rng(0).normal(size=points.shape)
    above, below = (lloyd((points + sign * step)[SOME], start)[0] for sign in (1, -1))
    points[~SOME] = np.nan
    grad = np.asarray(probe_gradient(points, start, SOME))
    assert (grad * step).sum() == pytest.approx(((above - below) * PROBE).sum() / 2, rel=1e-3)
    assert not grad[~SOME].any()


def test_vmap_within_pmap_solves_each_problem_apart():
    points, starts = zip(*map(draw, range(4)), strict=True)
    points, starts = (np.reshape(x, (2, 2, -1, WIDTH)) for x in (points, starts))
    centroids, clusters = jax.device_get(jax.pmap(jax.vmap(cosine_kmeans))(points, starts))
    for i in np.ndindex(2, 2):
        expected, expected_clusters = lloyd(points[i], starts[i])
        assert_close(centroids[i], expected)
        np.testing.assert_array_equal(clusters[i], expected_clusters)


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_a_point_of_nan_spoils_no_centroid(platform):
    points = np.array([[1, 0.1], [9, -0.9], [0, 2], [np.nan, 1]], np.float32)
    program = lowered_for(platform, lambda x: cosine_kmeans(x, x[1:3]), points)
    centroids, clusters = program.call(points)
    assert clusters.tolist() == [0, 0, 1, -1]
    np.testing.assert_allclose(centroids, np.eye(2), atol=1e-6)
