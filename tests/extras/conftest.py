"""Tests that need more than the extra `test`. `.ci/extras` installs that, and runs them."""

from tests.learner.conftest import _alone, _first_model, backbone, learner  # noqa: F401
