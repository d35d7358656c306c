"""Class maps of whole images, computed block by block."""
