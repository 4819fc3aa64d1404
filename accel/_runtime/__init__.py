"""What every op needs at run time: the gate, layouts, packed bits, broadcasting and random state."""
