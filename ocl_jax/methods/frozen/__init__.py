"""Methods that fit a classifier to fixed features in closed form, and store no image."""
