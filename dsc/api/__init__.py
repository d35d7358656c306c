"""The functions and estimators that Python users and the commands call."""
