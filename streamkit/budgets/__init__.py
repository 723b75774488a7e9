"""Setting and reading the RAM and disk budgets together."""
