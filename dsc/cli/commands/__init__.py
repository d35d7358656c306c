"""One module for each command: it calls the Python interface, and prints the result."""
