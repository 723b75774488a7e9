"""Order, batches and prefetch."""
