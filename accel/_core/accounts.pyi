from .ledger import Ledger
from .trace import Trace

class Accounts:
    trace: Trace
    signature: int
    kind: int
    torch_held: float
    torch_peak: float
    unsaved: float
    small: float
    joined: float
    largest: float
    recent: float
    def __init__(self, ledger: Ledger, expansions: dict[int, float]) -> None: ...
