"""Finds the recordings, and names their transcripts."""

import os
import stat
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from samewise.batch.speech.formats import FORMATS
from samewise.errors import InputError

STANDARD_STREAM = "-"
# Only to choose among a folder's files. How each is read depends on its bytes.
_SOUND = "wav w64 flac mp3 mp2 mpga m4a m4b aac ogg oga opus weba mka wma aif aiff aifc au caf amr ac3 eac3 wv sph"
_VIDEO = "mp4 m4v mov 3gp webm mkv ogv avi wmv asf flv mpg mpeg ts mts m2ts"
_ENDINGS = frozenset(f"{_SOUND} {_VIDEO}".split())


@dataclass
class FoundRecordings:
    recordings: dict[Path, Path] = field(default_factory=dict)
    """Each one's path, and the part of it below the folder that was given."""
    passed_over: list[Path] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)


def find_recordings(arguments: Iterable[str]) -> FoundRecordings:
    """A file that is named twice counts once."""
    found, places = FoundRecordings(), set()
    for argument in arguments:
        path = Path(argument)
        if argument != STANDARD_STREAM and not os.path.lexists(argument):
            advice = "samewise opens no address: download it first." if "://" in argument else "Check the path."
            found.errors.append(f"There is no file or folder {argument!r}. {advice}")
            continue
        is_folder = argument != STANDARD_STREAM and stat.S_ISDIR(_mode(path))
        for each in _search(path, found) if is_folder else [path]:
            if (place := _place(each)) not in places:
                places.add(place)
                found.recordings[each] = each.relative_to(path if is_folder else path.parent)
    return found


def is_stream(path: Path) -> bool:
    """What has no place for a transcript beside it, and may not be read twice."""
    if str(path) in (STANDARD_STREAM, "/dev/stdin") or path.is_relative_to("/dev/fd"):
        return True
    return stat.S_ISFIFO(_mode(path))


def name_transcripts(
    recordings: dict[Path, Path], folder: Path | None, formats: Sequence[str]
) -> dict[Path, dict[str, Path]]:
    """talk.mp3 gets talk.txt, or talk.mp3.txt if talk.wav would get that too. Without a folder, it lies beside."""
    bases = {path: folder / below if folder else path for path, below in recordings.items()}
    uses = Counter(_folded(base.with_suffix("")) for base in bases.values())
    owners = {_place(path): path for path in recordings}
    transcripts: dict[Path, dict[str, Path]] = {}
    for path, base in bases.items():
        is_ambiguous = uses[_folded(base.with_suffix(""))] > 1 or _ending(base) in FORMATS
        stem = base.name if is_ambiguous else base.stem
        transcripts[path] = {form: base.with_name(f"{stem}.{form}") for form in formats}
        for target in transcripts[path].values():
            if (other := owners.setdefault(_place(target), path)) != path:
                raise InputError(
                    f"{other} and {path} would both need {target}. Give the folder that holds both, or rename one."
                )
    return transcripts


def _search(folder: Path, found: FoundRecordings) -> list[Path]:
    def report(error: OSError) -> None:
        found.errors.append(f"Cannot read the folder {error.filename}: {error.strerror}. Check its permissions.")

    recordings, num_errors = [], len(found.errors)
    for parent, subfolders, names in os.walk(folder, onerror=report):
        # Hidden files include the ._talk.mp3 that macOS leaves beside talk.mp3.
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        below = [Path(parent, name) for name in subfolders]
        found.passed_over += [path for path in below if stat.S_ISLNK(_mode(path, follow_symlinks=False))]
        for path in (Path(parent, name) for name in sorted(names) if not name.startswith(".")):
            if _ending(path) in _ENDINGS and not is_stream(path):
                recordings.append(path)
            elif _ending(path) not in FORMATS:
                found.passed_over.append(path)
    if not recordings and len(found.errors) == num_errors:
        found.errors.append(
            f"No file in {folder} has the ending of a recording, such as .wav or .mp3. Name the files themselves."
        )
    return recordings


def _mode(path: Path, *, follow_symlinks: bool = True) -> int:
    """What cannot be examined is reported when it is read."""
    try:
        return path.stat(follow_symlinks=follow_symlinks).st_mode
    except OSError:
        return 0


def _ending(path: Path) -> str:
    return path.suffix[1:].lower()


def _place(path: Path) -> Path:
    """A link to a file is a recording in its own right, with its transcript beside it."""
    return Path(os.path.realpath(path.parent), path.name)


def _folded(path: Path) -> str:
    """Many file systems ignore letter case."""
    return str(_place(path)).casefold()
