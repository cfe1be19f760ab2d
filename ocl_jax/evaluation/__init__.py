"""Scores a state on test images, clean and under attack."""
