"""A damaged recording reads or is refused in one line, and FFmpeg says nothing."""

import pytest

from samewise.audio.recording import scan_at_once
from samewise.audio.sounds import to_sound
from samewise.audio.spectrogram import Spectrogram
from samewise.errors import InputError
from tests.speech.test_files import WITH_LENGTH, WITHOUT_LENGTH, file_of
from tests.support.effort import cases
from tests.support.mutations import NUMBERS, damaged, rounds


def with_a_number(rng, data):
    """Sizes, counts and rates are near the start, or in an index at the end."""
    size, place = rng.choice([1, 2, 4, 4, 8]), rng.choice([rng.randrange(100), rng.randrange(-900, 900)])
    number = (rng.choice([*NUMBERS, (1 << 63) - 1, 1 << 55]) % (1 << 8 * size)).to_bytes(
        size, rng.choice(["little", "big"])
    )
    return data[:place] + number + data[place:][size:]


@pytest.mark.parametrize(
    "kind", cases(["wav", "flac", "mp3", "m4a with its index last", "opus", "mkv video"], WITH_LENGTH | WITHOUT_LENGTH)
)
def test_recordings(kind, tmp_path, request, capfd):
    whole, path, spectrogram, outcomes = file_of(kind), tmp_path / "recording", Spectrogram(13, 100), set()
    request.getfixturevalue("little_memory")
    for rng in rounds(kind, 20):
        data = with_a_number(rng, whole) if rng.random() < 0.6 else damaged(rng, whole, rng.choice([200, None]))
        path.write_bytes(data)
        try:
            assert scan_at_once(to_sound(rng.choice([path, data])), spectrogram).duration > 0
            outcomes.add("read")
        except InputError as error:
            outcomes.add("refused" if str(error).isprintable() else repr(error))
        assert not capfd.readouterr().err
    assert outcomes == {"read", "refused"}
