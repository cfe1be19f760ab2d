"""Random views, on images from which each random choice can be read back."""

import jax
import numpy as np
import pytest

from ocl_jax.augment import random_view

COUNT, HEIGHT, WIDTH = 1000, 6, 8
KEYS = np.random.default_rng(0).integers(2**32, size=(2, 2), dtype=np.uint32)
LUMA = np.array([0.299, 0.587, 0.114])
OFF = {"crop_area": 1.0, "flip": False, "color_jitter": 0.0, "grayscale": 0.0}
USUAL = {"crop_area": 0.5, "flip": True, "color_jitter": 0.4, "grayscale": 0.2}
NOISE = np.random.default_rng(1).random((COUNT, HEIGHT, WIDTH, 3), np.float32)
compiled = jax.jit(random_view)


def view(images, key=KEYS[0], **options):
    """Views with only the given options turned on. A single image is repeated."""
    return np.asarray(compiled(key, np.broadcast_to(images, NOISE.shape), **OFF | options))


def same(a, b):
    return np.abs(a - b).max(axis=(1, 2, 3)) < 1e-5


def bilinear(image, y, x):
    top, left = min(int(y), HEIGHT - 2), min(int(x), WIDTH - 2)
    down, right = y - top, x - left
    return np.array([1 - down, down]) @ image[top : top + 2, left : left + 2] @ [1 - right, right]


def assert_uniform(values, low, high):
    assert low - 1e-3 <= values.min() and values.max() <= high + 1e-3
    quantiles = np.linspace(0, 1, 11)
    spread = (np.quantile(values, quantiles) - low) / (high - low)
    np.testing.assert_allclose(spread, quantiles, atol=0.07)


def test_with_everything_off_a_view_is_the_image():
    assert same(view(NOISE), NOISE).all()


def test_half_of_the_images_are_mirrored_left_to_right():
    views = view(NOISE, flip=True)
    mirrored = same(views, NOISE[:, :, ::-1])
    assert (mirrored ^ same(views, NOISE)).all()
    assert mirrored.mean() == pytest.approx(0.5, abs=0.06)


@pytest.mark.parametrize("share", [0.2, 1.0])
def test_the_given_share_of_images_turn_grey(share):
    views = view(NOISE, grayscale=share)
    grey = same(views, (NOISE @ LUMA)[..., None])
    assert (grey ^ same(views, NOISE)).all()
    assert grey.mean() == pytest.approx(share, abs=0.05)


def cropped(crop_area):
    """Where each pixel of each crop comes from, as row and column, and its blue value."""
    images = NOISE.copy()
    images[..., 0], images[..., 1] = np.mgrid[:HEIGHT, :WIDTH] / 8
    views = view(images, crop_area=crop_area)
    return 8 * views[..., 0], 8 * views[..., 1], views[..., 2]


@pytest.mark.parametrize("crop_area", [0.2, 0.5, 0.9])
def test_crops_lie_inside_the_image_with_a_uniform_area_and_place(crop_area):
    y, x, _ = cropped(crop_area)
    height, width = y[:, 2, 0] - y[:, 1, 0], x[:, 0, 2] - x[:, 0, 1]
    assert_uniform(height * width, crop_area, 1)
    assert np.abs(np.log(width / height)).max() <= np.log(4 / 3) + 1e-3
    assert (width / height).min() < 0.95 < 1.05 < (width / height).max()
    for second, extent, size in ((y[:, 1, 0], height, HEIGHT), (x[:, 0, 1], width, WIDTH)):
        edge, room = second + 0.5 - 1.5 * extent, (1 - extent) * size
        assert room.min() > -1e-3
        assert_uniform(edge[room > 0.05] / room[room > 0.05], 0, 1)


def test_crops_are_bilinear_samples_of_their_own_image():
    y, x, blue = cropped(0.3)
    for index in np.ndindex(10, HEIGHT, WIDTH):
        expected = bilinear(NOISE[index[0], ..., 2], y[index], x[index])
        assert blue[index] == pytest.approx(expected, abs=1e-5)


def test_four_images_in_five_get_three_independent_colour_factors():
    image = 0.3 + 0.15 * NOISE[0]  # Mild enough that nothing is clipped.
    views = view(image, color_jitter=0.4)
    untouched = same(views, image)
    assert untouched.mean() == pytest.approx(0.2, abs=0.05)

    # Brightness scales all three of these parts, contrast the last two, and saturation the last.
    grey = np.repeat((image @ LUMA)[..., None], 3, axis=2)
    parts = np.stack([np.full_like(grey, grey.mean()), grey - grey.mean(), image - grey])
    parts, targets = parts.reshape(3, -1).T, views[~untouched].reshape(-1, image.size).T
    scales = np.linalg.lstsq(parts, targets)[0]
    np.testing.assert_allclose(parts @ scales, targets, atol=1e-5)
    factors = [scales[0], scales[1] / scales[0], scales[2] / scales[1]]
    for factor in factors:
        assert_uniform(factor, 0.6, 1.4)
    np.testing.assert_allclose(np.corrcoef(factors), np.eye(3), atol=0.15)


def test_the_strongest_views_of_saturated_images_stay_in_range():
    views = view(NOISE.round(), **USUAL | {"crop_area": 0.01, "color_jitter": 1.0})
    assert (views.shape, views.dtype) == (NOISE.shape, np.float32)
    assert (views.min(), views.max()) == (0, 1)


def test_views_differ_by_key_and_by_row():
    views = view(NOISE[0], **USUAL)
    np.testing.assert_array_equal(view(NOISE[0], **USUAL), views)
    assert not same(view(NOISE[0], KEYS[1], **USUAL), views).any()
    assert len(np.unique(views.reshape(COUNT, -1), axis=0)) == COUNT


def test_nan_in_one_image_stays_there():
    images = NOISE.copy()
    images[3] = np.nan
    assert np.flatnonzero(~same(view(images, **USUAL), view(NOISE, **USUAL))).tolist() == [3]


def test_gradients_are_finite_on_black_images_and_match_finite_differences():
    images = 0.3 + 0.15 * NOISE
    images[0] = 0
    grad = np.asarray(jax.jit(jax.grad(lambda x: (random_view(KEYS[0], x) * NOISE).sum()))(images))
    assert np.isfinite(grad).all()
    # Where nothing is clipped a view is linear, so a large step is exact.
    step = 0.05 * NOISE[::-1]
    change = (view(images + step, **USUAL) - view(images, **USUAL)) * NOISE
    np.testing.assert_allclose((grad * step).sum((1, 2, 3))[1:], change.sum((1, 2, 3))[1:], 1e-3)


def test_vmap_over_keys_within_pmap_over_batches_equals_separate_calls():
    batches = np.stack([NOISE, 1 - NOISE])
    mapped = jax.pmap(jax.vmap(random_view, (0, None)), in_axes=(None, 0))
    views = np.asarray(mapped(KEYS, batches))
    for device, i in np.ndindex(2, 2):
        assert same(views[device, i], view(batches[device], KEYS[i], **USUAL)).all()
