"""Integer hashes, mostly of 64-bit words. They guard against accidents, not against an adversary."""

from .._lanes.values import Number

_LOW = 0xFFFFFFFF
_GOLDEN = 0x9E3779B97F4A7C15


def keyed(word: Number, key: Number) -> Number:
    """A term of a sum in which each word has its own random key. One widening product, as in UMAC's NH.

    Thanks to the added word, no change within one half leaves it the same.
    """
    word = word ^ key
    return (word & _LOW) * (word >> 32) + word


def mixed(word: Number) -> Number:
    """Of 32 bits, with the constants of Wellons' "lowbias32". The masks are for tensors, whose shifts keep the sign."""
    word = (word ^ word >> 16 & 0xFFFF) * 0x7FEB352D
    word = (word ^ word >> 15 & 0x1FFFF) * (0x846CA68B - 2**32)
    return word ^ word >> 16 & 0xFFFF


def scrambled(word: Number, position: Number) -> Number:
    """SplitMix64's output at `position`, for the seed `word`. No two words give the same."""
    word = word + position * _GOLDEN
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9
    word = (word ^ word >> 27) * 0x94D049BB133111EB
    return word ^ word >> 31
