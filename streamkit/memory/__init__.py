"""The budget, the cache store, probes and release."""
