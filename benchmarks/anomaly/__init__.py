"""The accuracy and speed of anomaly detection."""
