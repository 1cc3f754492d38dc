"""From the images of a request to tokens of its prompt, and tiles for the vision tower."""
