"""KD, FT and TRADES's divergence against their equations."""

import jax
import numpy as np
import pytest
from scipy.special import log_softmax, softmax

from ocl_jax import losses

STUDENT, TEACHER = np.random.default_rng(0).normal(size=(2, 7, 6)).astype(np.float32)
OLD = np.arange(6) < 4


def test_kd_is_a_scaled_cross_entropy_over_the_old_classes():
    p, log_q = softmax(TEACHER[:, :4] / 3, 1), log_softmax(STUDENT[:, :4] / 3, 1)
    value, (student, teacher) = jax.value_and_grad(losses.distillation, (0, 1))(
        STUDENT, TEACHER, temperature=3.0, class_mask=OLD
    )
    assert value == pytest.approx(9 * -(p * log_q).sum(1).mean(), rel=1e-5)
    np.testing.assert_allclose(student[:, :4], 3 * (np.exp(log_q) - p) / 7, atol=1e-6)
    assert not student[:, 4:].any() and not teacher.any()


def test_ft_is_the_mean_absolute_difference_and_flat_where_the_features_agree():
    both = jax.value_and_grad(losses.feature_transfer, (0, 1))
    value, (student, teacher) = both(STUDENT, TEACHER)
    assert value == pytest.approx(np.abs(STUDENT - TEACHER).mean(), rel=1e-5)
    assert student.all() and not teacher.any()
    assert not both(STUDENT, STUDENT)[1][0].any()


def test_consistency_is_the_divergence_from_the_clean_distribution():
    log_q, log_p = (log_softmax(z[:, :4], 1) for z in (STUDENT, TEACHER))
    value = losses.consistency(STUDENT, TEACHER, class_mask=OLD)
    assert value == pytest.approx((np.exp(log_p) * (log_p - log_q)).sum(1).mean(), rel=1e-5)


@pytest.mark.parametrize("loss", [losses.distillation, losses.feature_transfer, losses.consistency])
def test_masked_rows_have_no_effect_whatever_they_hold(loss):
    mask, both = np.arange(7) < 5, jax.jit(jax.value_and_grad(loss))
    value, gradient = both(
        *(np.where(mask[:, None], z, np.nan) for z in (STUDENT, TEACHER)), mask=mask
    )
    assert value == pytest.approx(float(loss(STUDENT[:5], TEACHER[:5])), rel=1e-5)
    assert np.isfinite(gradient).all() and not gradient[5:].any()
    assert both(STUDENT, TEACHER, mask=np.zeros(7, bool))[0] == 0
    with pytest.raises(ValueError, match="one shape"):
        loss(STUDENT, TEACHER[:1])
