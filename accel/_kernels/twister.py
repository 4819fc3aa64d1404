"""Bernoulli draws from a Mersenne Twister, for the CPU. Each word depends on earlier ones, so this is one item."""

from .._lanes.kernel import kernel
from .._lanes.team import Pointer, Team, Tile
from .._lanes.values import Lanes, smaller
from .._rules.twister import MIDDLE, STATE_WORDS, temper, twist

# Draws in one round, at two words each: the fewest that fill both whole states and whole words of a mask.
ROUND = 2 * STATE_WORDS
WINDOW = STATE_WORDS + 2 * ROUND
HIGH_BITS = 21  # of the first word; with the second they make the 53 of a float64


@kernel(whole_rows=True)
def bernoulli(team: Team, mask: Pointer, window: Pointer, used: Lanes, high: Lanes, low: Lanes) -> None:
    """Sets the bits whose draw is below `high << 32 | low`.

    `window` starts with a state, of which `used` words are spent. It ends up with the words of the last round.
    """
    high, low = high.to(window[0].type), low.to(window[0].type)
    for turn in team.range(0, (team.columns + ROUND - 1) // ROUND):
        with team.when(turn > 0):
            for tile in team.tiles(0, STATE_WORDS):
                tile.store(window, tile.load(window + 2 * ROUND))
        for tile in team.tiles(0, 2 * ROUND):
            tile.store(window + STATE_WORDS, twist(*(tile.load(window + offset) for offset in (0, 1, MIDDLE))))
        for tile in team.tiles(0, smaller(team.columns - turn * ROUND, ROUND)):
            first, second = _outputs(tile, window + used)
            first &= (1 << HIGH_BITS) - 1
            below = (second ^ 1 << 31) < (low ^ 1 << 31)  # unsigned
            tile.store_bits(mask + turn * (ROUND // 32), (first < high) | (first == high) & below)


def _outputs(tile: Tile, words: Pointer) -> list[Lanes]:
    """The first and the second output for each lane. The window has room for whole tiles."""
    width = tile.team.width
    low, high = (temper(Tile(tile.team, 2 * tile.start + offset, None).load(words)) for offset in (0, width))
    return [low.shuffle(range(parity, 2 * width, 2), high) for parity in (0, 1)]
