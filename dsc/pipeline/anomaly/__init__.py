"""The stages that train, apply and evaluate an anomaly detector."""
