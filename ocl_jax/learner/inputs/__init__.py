"""Finds the user's images and labels, and embeds the images."""
