"""What folders and label tables say of each image's class and part."""
