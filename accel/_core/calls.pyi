import enum

def why_bypassed() -> str | None: ...

class Effect(enum.IntEnum):
    QUERY = 0
    VIEW = 1
    READS = 2
    WRITES = 3
    BACKWARD = 4
    OPAQUE = 5
    UNKNOWN = 6

class SignRule(enum.IntEnum):
    NO_RULE = 0
    OF_OPERANDS = 1
    OF_PRODUCT = 2
    OF_SUM = 3
