"""MT19937, from Matsumoto and Nishimura 1998, "Mersenne Twister". It is the generator of torch on the CPU."""

from .._lanes.values import Number, where

STATE_WORDS = 624
MIDDLE = 397


def twist(first: Number, second: Number, middle: Number) -> Number:
    """Word k + 624 of the sequence, from words k, k + 1 and k + 397."""
    joined = first & 0x80000000 | second & 0x7FFFFFFF
    shifted = middle ^ joined >> 1
    return where(joined & 1 != 0, shifted ^ 0x9908B0DF, shifted)


def temper(word: Number) -> Number:
    """The output for a word of the sequence."""
    word ^= word >> 11
    word ^= word << 7 & 0x9D2C5680
    word ^= word << 15 & 0xEFC60000
    return word ^ word >> 18
