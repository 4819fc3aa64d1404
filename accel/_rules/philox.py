"""Philox4x32-10, from Salmon et al. 2011, "Parallel Random Numbers: As Easy as 1, 2, 3"."""

from .._lanes.values import Number

_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_LOW = 0xFFFFFFFF


def philox(position: Number, stream: Number, key: Number) -> tuple[Number, Number]:
    """128 random bits, as two 64-bit halves, for the counter (position, stream).

    Words sit in 64-bit lanes, where the widening product is one SIMD instruction. High halves hold rubbish that
    no product reads.
    """
    words = position, position >> 32, stream, stream >> 32
    keys = key, key >> 32
    for _ in range(10):
        first, second = (words[0] & _LOW) * _MULTIPLIERS[0], (words[2] & _LOW) * _MULTIPLIERS[1]
        words = second >> 32 ^ words[1] ^ keys[0], second, first >> 32 ^ words[3] ^ keys[1], first
        keys = keys[0] + _KEY_STEPS[0], keys[1] + _KEY_STEPS[1]
    return words[0] & _LOW | words[1] << 32, words[2] & _LOW | words[3] << 32
