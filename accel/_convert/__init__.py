"""convert, set_replace_torch and the memory report."""
