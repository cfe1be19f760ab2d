"""OpenACL's proxy pool between tasks: Eqs. 6 and 7, re-initialisation and growth."""

import itertools

import jax
import numpy as np
import pytest

from ocl_jax.methods.openacl import proxies as pool
from tests.functions.test_kmeans import lloyd, unit


def eq6(features, labels, proxies, free):
    votes = np.zeros((len(proxies), len(proxies)), int)
    for feature, label in zip(features, labels, strict=True):
        best = max(np.flatnonzero(free), key=lambda j: unit(feature) @ unit(proxies[j]))
        votes[label, best] += 1
    return votes


def eq7(votes, similarity, new, free):
    """Settles the strongest claim first: by votes, then by mean cosine."""
    winners = np.full(len(votes), -1)
    claims = [(c, p) for c in np.flatnonzero(new) for p in np.flatnonzero(free)]
    for c, p in sorted(claims, key=lambda claim: (-votes[claim], -similarity[claim])):
        if winners[c] < 0 and p not in winners:
            winners[c] = p
    return winners


def renewals(proxies, features, known, active, rounds):
    """Section 4.3's new free proxies, for every draw of features that k-means could start from."""
    for drawn in itertools.combinations(features, (active & ~known).sum()):
        centroids, _ = lloyd(features, np.array([*proxies[known], *drawn]), rounds)
        anchors, centroids = list(unit(proxies[known])), list(centroids)
        while anchors:
            pairs = itertools.product(range(len(anchors)), range(len(centroids)))
            a, c = max(pairs, key=lambda pair: anchors[pair[0]] @ centroids[pair[1]])
            del anchors[a], centroids[c]
        yield np.array(centroids)


SIZE, WIDTH, IMAGES, TRIALS = 10, 4, 24, 600
KEYS = np.random.default_rng(0).integers(2**32, size=(TRIALS, 2), dtype=np.uint32)
NO_SIMILARITY = np.zeros((SIZE, SIZE))
elect_each = jax.jit(jax.vmap(pool.elect, (0, 0, 0, 0, 0, None)), static_argnums=5)


def rows(*chosen):
    return np.isin(np.arange(SIZE), chosen)


def table(entries):
    result = np.zeros((SIZE, SIZE))
    for index, value in entries.items():
        result[index] = value
    return result


def in_order(vectors):
    return vectors[np.argsort(vectors[:, 0])]


def elections(votes, similarity, new, free, random_collisions):
    """The winners under each of many keys, `[TRIALS, SIZE]`, of one election or of one a key."""
    tables = (np.broadcast_to(np.float32(x), (TRIALS, SIZE, SIZE)) for x in (votes, similarity))
    masks = (np.broadcast_to(x, (TRIALS, SIZE)) for x in (new, free))
    return np.asarray(elect_each(KEYS, *tables, *masks, random_collisions))


def random_elections():
    """Few votes, so that ties and collisions are common. A new class's own row is free."""
    rng = np.random.default_rng(1)
    free = rng.random((TRIALS, SIZE)) < 0.6
    new = free & (rng.random((TRIALS, SIZE)) < 0.6)
    shape = (TRIALS, SIZE, SIZE)
    return rng.integers(4, size=shape), rng.uniform(-1, 1, shape), new, free


@pytest.mark.parametrize("seed", range(3))
def test_votes_go_to_the_nearest_free_proxy(seed):
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(IMAGES, WIDTH))
    proxies = rng.normal(size=(SIZE, WIDTH)) * rng.uniform(0.1, 10, (SIZE, 1))
    labels, free = rng.permutation(np.resize([5, 2, 7], IMAGES)), rows(1, 2, 5, 7, 8)
    votes, similarity = jax.device_get(pool.count_votes(features, labels, proxies, free))
    np.testing.assert_array_equal(votes, eq6(features, labels, proxies, free))
    expected = np.zeros((SIZE, SIZE))
    for c in (5, 2, 7):
        expected[c] = np.mean([unit(proxies) @ unit(x) for x in features[labels == c]], axis=0)
    np.testing.assert_allclose(similarity, expected, atol=1e-6)


@pytest.mark.parametrize("fill", [0.0, -1.0], ids=["zero", "opposite"])
def test_features_near_no_proxy_still_vote_for_a_free_one(fill):
    features, proxies = np.full((IMAGES, WIDTH), fill), np.ones((SIZE, WIDTH))
    votes, similarity = jax.device_get(
        pool.count_votes(features, np.full(IMAGES, 4), proxies, rows(4, 6))
    )
    assert votes.sum() == votes[4, [4, 6]].sum() == IMAGES
    np.testing.assert_allclose(similarity[4], fill, atol=1e-6)


@pytest.mark.parametrize("random_collisions", [False, True])
def test_without_collisions_each_class_gets_its_most_voted_proxy(random_collisions):
    votes = table({(2, 8): 3, (2, 5): 2, (5, 2): 9, (5, 8): 1, (7, 7): 1})
    # One more vote outweighs any difference in cosine.
    similarity = table({(2, 8): -1, (2, 5): 1})
    winners = elections(votes, similarity, rows(2, 5, 7), rows(2, 5, 7, 8), random_collisions)
    assert (winners == [-1, -1, 8, -1, -1, 2, -1, 7, -1, -1]).all()


def test_a_contested_proxy_goes_to_the_class_with_most_votes():
    votes = table({(1, 6): 5, (1, 3): 2, (2, 6): 9, (3, 6): 4})
    similarity = table({(3, 3): 0.9, (3, 1): 0.2, (3, 2): 0.5})
    winners = elections(votes, similarity, rows(1, 2, 3), rows(1, 2, 3, 6), False)
    # Class 1 falls back on its other votes, and class 3, which has none, on cosine.
    assert (winners[:, 1:4] == [3, 6, 2]).all()


def test_greedy_elections_match_the_loop():
    cases = random_elections()
    expected = [eq7(*case) for case in zip(*cases, strict=True)]
    np.testing.assert_array_equal(elections(*cases, False), expected)


def test_random_collisions_are_fair_to_claimants_and_spare_the_other_classes():
    claims = {(1, 6): 50, (2, 6): 9, (3, 6): 2, (4, 7): 1}
    second_choices = {(1, 7): 40, (1, 8): 3, (2, 9): 1, (3, 1): 1}
    votes = table(claims | second_choices)
    winners = elections(votes, NO_SIMILARITY, rows(1, 2, 3, 4), ~rows(0), True)[:, 1:5]
    outcomes, counts = np.unique(winners, axis=0, return_counts=True)
    assert outcomes.tolist() == [[6, 9, 1, 7], [8, 6, 1, 7], [8, 9, 6, 7]]
    np.testing.assert_allclose(counts / TRIALS, 1 / 3, atol=0.07)


def test_random_elections_give_each_favourite_to_a_claimant_and_the_rest_greedily():
    cases = random_elections()
    for winners, votes, similarity, new, free in zip(elections(*cases, True), *cases, strict=True):
        favourites = {
            c: max(np.flatnonzero(free), key=lambda p, c=c: (votes[c, p], similarity[c, p]))
            for c in np.flatnonzero(new)
        }
        lucky = [c for c in favourites if winners[c] == favourites[c]]
        assert sorted(winners[lucky]) == sorted(set(favourites.values()))
        rest = eq7(votes, similarity, new & ~rows(*lucky), free & ~rows(*winners[lucky]))
        np.testing.assert_array_equal(np.delete(winners, lucky), np.delete(rest, lucky))


@pytest.mark.parametrize("random_collisions", [False, True])
def test_collapsed_votes_still_give_every_class_its_own_proxy(random_collisions):
    votes, last = table({(c, 8): 250 for c in (6, 7, 8, 9)}), rows(6, 7, 8, 9)
    winners = elections(votes, NO_SIMILARITY, last, last, random_collisions)
    assert (winners[:, :6] == -1).all()
    assert (np.sort(winners[:, 6:]) == [6, 7, 8, 9]).all()


def test_moving_winners_only_permutes_the_free_rows():
    proxies = np.arange(SIZE * WIDTH, dtype=np.float32).reshape(SIZE, WIDTH)
    for case in itertools.islice(zip(*random_elections(), strict=True), 100):
        winners, (new, free) = np.int32(eq7(*case)), case[2:]
        moved = np.asarray(pool.move_to_class_rows(proxies, winners, free))
        np.testing.assert_array_equal(moved[new], proxies[winners[new]])
        np.testing.assert_array_equal(moved[~free], proxies[~free])
        np.testing.assert_array_equal(in_order(moved), proxies)


def test_scattered_classes_end_in_the_rows_of_their_own_names():
    rng = np.random.default_rng(2)
    proxies, homes = unit(rng.normal(size=(SIZE, WIDTH))), rng.permutation(SIZE)
    current, free = proxies, ~rows()
    for task in ([5, 2, 7], [0], [9, 1]):
        labels = np.resize(task, IMAGES)
        votes, similarity = pool.count_votes(3 * proxies[homes[labels]], labels, current, free)
        winners = elections(votes, similarity, rows(*task), free, False)[0]
        current = np.asarray(pool.move_to_class_rows(current, winners, free))
        free = free & ~rows(*task)
    np.testing.assert_allclose(current[~free], proxies[homes[~free]], atol=1e-7)


KNOWN, ACTIVE = rows(0, 2, 7), rows(0, 1, 2, 5, 7, 8)
FREE = ACTIVE & ~KNOWN


def pool_and_features(seed):
    rng = np.random.default_rng(seed)
    return np.float32(3 * rng.normal(size=(SIZE, WIDTH))), rng.normal(size=(SIZE, WIDTH))


def renew(trial, proxies, features, rounds=3):
    return np.asarray(pool.reinitialize(KEYS[trial], proxies, features, KNOWN, ACTIVE, rounds))


@pytest.mark.parametrize(("seed", "rounds"), [(0, 1), (1, 2), (2, 5)])
@pytest.mark.parametrize("crowded", [False, True])
def test_free_proxies_become_the_centroids_that_no_known_proxy_claims(seed, rounds, crowded):
    proxies, features = pool_and_features(seed)
    if crowded:  # Known proxies that share a nearest centroid must still drop one each.
        proxies[KNOWN] = 10 * features[0] + 0.1 * proxies[KNOWN]
    renewed = renew(seed, proxies, features, rounds)
    np.testing.assert_array_equal(renewed[~FREE], proxies[~FREE])
    assert any(
        np.allclose(in_order(renewed[FREE]), in_order(expected), atol=1e-5)
        for expected in renewals(proxies, features, KNOWN, ACTIVE, rounds)
    )


def test_renewal_depends_on_the_key_and_not_on_the_old_free_or_unused_proxies():
    proxies, features = pool_and_features(0)
    renewed = renew(0, proxies, features)[FREE]
    assert not np.allclose(renew(1, proxies, features)[FREE], renewed)
    proxies[~KNOWN] = features[0]
    np.testing.assert_array_equal(renew(0, proxies, features)[FREE], renewed)


def test_renewal_from_zero_features_is_finite():
    proxies, features = pool_and_features(0)
    assert np.isfinite(renew(0, proxies, 0 * features)).all()


def test_renewal_from_fewer_features_than_free_proxies():
    proxies, features = pool_and_features(0)
    renewed = renew(0, proxies, features[:2])
    np.testing.assert_array_equal(renewed[~FREE], proxies[~FREE])
    np.testing.assert_allclose(np.linalg.norm(renewed[FREE], axis=1), 1, rtol=1e-5)


@pytest.mark.parametrize(
    ("initial", "growth", "assigned", "size"),
    [
        (50, 50, 0, 50),
        (50, 50, 39, 50),
        (50, 50, 40, 100),
        (50, 50, 79, 100),
        (50, 50, 80, 150),
        (100, 100, 120, 200),
        (1, 2, 8, 11),
        (100, 0, 100, 100),
    ],
)
def test_the_pool_grows_when_four_fifths_are_assigned(initial, growth, assigned, size):
    assert pool.pool_size(initial, growth, assigned) == size


@pytest.fixture(scope="module")
def initial_pools():
    def make(key):
        return {name: init(key, (50, 200)) for name, init in pool.INITIALIZERS.items()}

    return jax.device_get(jax.jit(make)(KEYS[0]))


@pytest.mark.parametrize(
    ("name", "variance", "kurtosis"),
    [
        ("uniform", 1 / 200, 1.8),
        ("normal", 1 / 200, 3.0),
        ("xavier", 2 / (50 + 200), 1.8),
        ("kaiming", 2 / 200, 1.8),
    ],
)
def test_initial_proxies_follow_their_distribution(initial_pools, name, variance, kurtosis):
    proxies = initial_pools[name]
    assert proxies.shape == (50, 200)
    assert abs(proxies.mean()) < 0.05 * variance**0.5
    assert proxies.var() == pytest.approx(variance, rel=0.05)
    assert (proxies**4).mean() / proxies.var() ** 2 == pytest.approx(kurtosis, abs=0.2)
    if name in ("uniform", "normal"):
        np.testing.assert_allclose(np.linalg.norm(proxies, axis=1), 1, rtol=1e-5)
