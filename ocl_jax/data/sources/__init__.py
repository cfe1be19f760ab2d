"""Files, archives, text and images, as every reader sees them."""
