"""Files fetched resumably, and checked."""
