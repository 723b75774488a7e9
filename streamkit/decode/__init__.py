"""Values from bytes."""
