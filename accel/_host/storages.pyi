from torch import UntypedStorage

CAN_LOCK: bool
LOCKED: str

def set_locked(storage: UntypedStorage, is_locked: bool) -> None: ...
