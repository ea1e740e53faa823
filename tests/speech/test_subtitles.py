"""Subtitles open in independent parsers, with all of their text, whatever times the model wrote."""

import html
from itertools import pairwise

import pytest
import srt
import webvtt

from samewise.outputs import Transcription, TranscriptionSegment
from samewise.protocols.subtitles import to_srt, to_vtt
from tests.support.mutations import rounds

TEXTS = [" Hello.", "語", "", " ", "\n\n", "\r", "\u2028", "-->", " a <b> c", "<", "&", "&amp;", "{\\an8}", "7", "NOTE"]
TEXTS += ["\n\n2\n00:00:01,000 --> 00:00:02,000\n", "WEBVTT", "00:01.000 --> 00:02.000"]


def transcription(duration, *segments):
    made = [TranscriptionSegment(start, end, text, [], 0, 0.0, 1.0) for start, end, text in segments]
    return Transcription("".join(each.text for each in made), "en", made, duration, duration, True, {}, [])


def srt_cues(result):
    cues = list(srt.parse(to_srt(result)))
    assert [cue.index for cue in cues] == list(range(1, len(cues) + 1))
    return [(cue.start.total_seconds(), cue.end.total_seconds(), cue.content.replace("\u2060", "")) for cue in cues]


def vtt_cues(result):
    def seconds(clock):
        return srt.srt_timestamp_to_timedelta(clock).total_seconds()

    return [
        (seconds(cue.start), seconds(cue.end), html.unescape(cue.text)) for cue in webvtt.from_string(to_vtt(result))
    ]


def test_the_exact_forms():
    result = transcription(4000, (0, 1.5, " Tom & <i>Jerry</i>"), (3661.02, 3662, " a --> b < c"))
    assert to_srt(result) == (
        "1\n00:00:00,000 --> 00:00:01,500\nTom & <\u2060i>Jerry<\u2060/i>\n\n"
        "2\n01:01:01,020 --> 01:01:02,000\na --\u2060> b < c\n\n"
    )
    assert to_vtt(result) == (
        "WEBVTT\n\n00:00:00.000 --> 00:00:01.500\nTom &amp; &lt;i&gt;Jerry&lt;/i&gt;\n\n"
        "01:01:01.020 --> 01:01:02.000\na --&gt; b &lt; c\n\n"
    )


@pytest.mark.parametrize(
    ("segments", "cues"),
    [
        ([], []),
        ([(0, 2, " "), (2, 30, " a\0")], [(2, 10, "a\ufffd")]),
        ([(0, 2, " a"), (5, 5, " b"), (8, 9, " c")], [(0, 2, "a"), (5, 6, "b"), (8, 9, "c")]),
        ([(0, 2, " a"), (2, 1, " b"), (2, 9, " c")], [(0, 2, "a b"), (2, 9, "c")]),
        ([(0, 0, " a"), (0, 3, " b")], [(0, 3, "a b")]),
        ([(0, 2, " a"), (12, 14, " b"), (14, 15, " c")], [(0, 2, "a"), (9, 10, "b c")]),
        ([(0, 5, " a"), (4, 8, " b")], [(0, 5, "a"), (5, 8, "b")]),
    ],
)
def test_odd_times_are_mended(segments, cues):
    assert srt_cues(transcription(10, *segments)) == vtt_cues(transcription(10, *segments)) == cues


def test_any_segments_give_valid_cues_with_all_their_text():
    for rng in rounds("subtitles", 300):
        duration = rng.choice([0.0001, 0.5, 7.0, 400_000.0])
        times = [rng.choice([0, duration, round(rng.uniform(0, 1.3 * duration), 2)]) for _ in range(12)]
        times = sorted(times) if rng.random() < 0.6 else times
        texts = ["".join(rng.choices(TEXTS, k=rng.randrange(4))) for _ in range(rng.randrange(7))]
        result = transcription(duration, *zip(times[::2], times[1::2], texts, strict=False))
        cues = srt_cues(result)
        assert cues == vtt_cues(result)
        assert all(0 <= start < end <= max(duration, 0.001) and text for start, end, text in cues)
        assert all(first[1] <= second[0] for first, second in pairwise(cues))
        assert "".join("".join(text for *_, text in cues).split()) == "".join(result.text.split())
