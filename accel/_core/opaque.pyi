writes_on_device: dict[object, bool]
