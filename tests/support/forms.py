"""Multipart forms, written out so that a test can damage them."""

TRANSCRIPTIONS, TRANSLATIONS = "/v1/audio/transcriptions", "/v1/audio/translations"
FORM = {"content-type": "multipart/form-data; boundary=between-the-parts"}


def form(file, fields=()):
    parts = [(f'name="{name}"', value if isinstance(value, bytes) else str(value)) for name, value in fields]
    parts += [] if file is None else [('name="file"; filename="a.wav"', file)]
    pieces = [
        piece
        for naming, value in parts
        for piece in (f"--between-the-parts\r\nContent-Disposition: form-data; {naming}\r\n\r\n", value, "\r\n")
    ]
    pieces.append("--between-the-parts--\r\n")
    return b"".join(each if isinstance(each, bytes) else each.encode(errors="surrogatepass") for each in pieces)


def upload(served, file, path=TRANSCRIPTIONS, **fields):
    return served.call(path, form(file, fields.items()), **FORM)
