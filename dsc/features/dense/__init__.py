"""Features of every pixel of an image, and of the window around it."""
