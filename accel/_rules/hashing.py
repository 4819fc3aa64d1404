"""Integer hashes of 64-bit words. They guard against accidents, not against an adversary."""

from .._lanes.values import Number

_LOW = 0xFFFFFFFF
_GOLDEN = 0x9E3779B97F4A7C15


def keyed(word: Number, key: Number) -> Number:
    """A term of a sum in which each word has its own random key. One widening product, as in UMAC's NH.

    Thanks to the added word, no change within one half leaves it the same.
    """
    word = word ^ key
    return (word & _LOW) * (word >> 32) + word


def scrambled(word: Number, position: Number) -> Number:
    """SplitMix64's output at `position`, for the seed `word`. No two words give the same."""
    word = word + position * _GOLDEN
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9
    word = (word ^ word >> 27) * 0x94D049BB133111EB
    return word ^ word >> 31
