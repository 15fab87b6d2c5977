"""`scratchnet demo`, and the synthetic data that it runs on."""
