"""`convert` and `set_replace_torch`: scope, then record, plan and replay."""
