"""The labelling application of `dsc label`: its CSV, its session and its server."""
