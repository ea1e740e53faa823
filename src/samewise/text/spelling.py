"""The bytes that each token stands for."""

import re

BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# A byte-level vocabulary writes a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(0x100 + i): byte for i, byte in enumerate(_OTHERS)}


def piece_bytes(piece: str, *, byte_level: bool) -> bytes:
    if byte_level:
        return (
            bytes(map(_BYTE_OF.__getitem__, piece)) if all(letter in _BYTE_OF for letter in piece) else piece.encode()
        )
    match = BYTE_PIECE.fullmatch(piece)
    return bytes.fromhex(match[1]) if match else piece.replace("▁", " ").encode()
