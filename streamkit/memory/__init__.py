"""The budget, probes of the system, release, the guard and large variables."""
