"""Each door turns one wire format into a `Request` and the answer back again."""
