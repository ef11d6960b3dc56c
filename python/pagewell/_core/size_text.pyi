def parse(text: bytes, what: str, /) -> int:
    """The bytes in a size such as b"20 GiB". The ValueError for anything else begins with `what`."""
