from .ledger import Ledger
from .solver import Trace

class Accounts:
    trace: Trace
    torch_held: float
    torch_peak: float
    small: float
    joined: float
    largest: float
    recent: float
    def __init__(self, ledger: Ledger) -> None: ...
