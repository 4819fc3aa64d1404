trusted_formulas: set[tuple[object, ...]]
