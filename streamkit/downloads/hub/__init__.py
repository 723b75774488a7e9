"""Dataset repositories on the Hugging Face Hub: their splits, and fetching one."""
