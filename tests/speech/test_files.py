"""Every form of a recording reads as the same sound, and what is no whole recording is refused."""

import io
import os
import socket
import struct
import tempfile
import tracemalloc
import wave
from functools import cache

import av
import numpy as np
import pytest
import torch

from samewise.audio import sounds
from samewise.audio.sounds import as_recordings, to_sound
from samewise.errors import InputError
from tests.support.speech import RATE, encoded, tones

SECONDS = 3
VARIABLE = {"flags": "+qscale", "global_quality": "236"}
ID3V1 = b"TAG" + bytes(125)


def samples_of(given):
    return np.concatenate([np.empty(0, np.float32), *to_sound(given).read()])


def sweep(rate, seconds=SECONDS):
    time = np.arange(seconds * rate) / rate
    return (0.5 * np.sin(2 * np.pi * (200 + 100 * time) * time)).astype(np.float32)


def pcm_wav(frames, rate=RATE):
    """By another writer than FFmpeg. `frames` has a column for each channel."""
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((frames.shape[1], frames.itemsize, rate, 0, "NONE", ""))
        writer.writeframes(frames.tobytes())
    return file.getvalue()


def piped_wav(size):
    data, placeholder = pcm_wav((sweep(RATE) * 32767).astype("<i2")[:, None]), struct.pack("<I", size)
    return data[:4] + placeholder + data[8:40] + placeholder + data[44:]


def write_sound(output, stream, samples):
    frame = av.AudioFrame.from_ndarray(np.stack([samples] * stream.channels), "fltp", stream.layout)
    frame.sample_rate, frame.pts = RATE, 0
    output.mux([*stream.encode(frame), *stream.encode(None)])


def with_options(container, codec, samples, codec_options, **options):
    with av.open(file := io.BytesIO(), "w", container, options) as output:
        write_sound(output, output.add_stream(codec, RATE, codec_options, layout="stereo"), samples)
    return file.getvalue()


def with_pictures(container, codec, picture_codec="mpeg4", count=25, **options):
    """The pictures come first, and in a video go on after the sound."""
    with av.open(file := io.BytesIO(), "w", container, options) as output:
        pixels = "rgb24" if picture_codec == "png" else "yuv420p"
        video = output.add_stream(picture_codec, 5, width=32, height=32, pix_fmt=pixels)
        audio = codec and output.add_stream(codec, RATE, layout="mono")
        for picture in np.random.default_rng(0).integers(0, 256, (count, 32, 32, 3), np.uint8):
            output.mux(video.encode(av.VideoFrame.from_ndarray(picture)))
        output.mux(video.encode(None))
        if audio:
            write_sound(output, audio, sweep(RATE))
    return file.getvalue()


def made(container, codec, rate=RATE, channels=1, **options):
    return lambda: encoded([sweep(rate)] * channels, container, codec, rate, **options)


WITH_LENGTH = {
    "wav": made("wav", "pcm_s16le"),
    "wav of 8 bits": made("wav", "pcm_u8", 8000),
    "extensible wav of 24 bits": made("wav", "pcm_s24le", 96000, 2),
    "wav of floats": made("wav", "pcm_f32le", 11025),
    "rf64": made("wav", "pcm_s16le", rf64="always"),
    "aiff": made("aiff", "pcm_s16be"),
    "flac": made("flac", "flac", 44100, 2),
    "mp3": made("mp3", "libmp3lame", 44100),
    "mp3 at 8 kHz": made("mp3", "libmp3lame", 8000),
    "mp3 of variable bit rate": lambda: with_options("mp3", "libmp3lame", sweep(RATE), VARIABLE),
    "mp3 with a cover": lambda: with_pictures("mp3", "libmp3lame", "png", 1) + ID3V1,
    "m4a with its index last": made("ipod", "aac"),
    "m4a in fragments": made("mp4", "aac", movflags="empty_moov", frag_duration="700000"),
    "vorbis": lambda: with_options("ogg", "vorbis", sweep(RATE), {"strict": "experimental"}),
    "opus": made("ogg", "libopus", 48000),
    "webm": made("webm", "libopus", 48000),
    "mp4 video": lambda: with_pictures("mp4", "aac"),
    "mkv video": lambda: with_pictures("matroska", "flac"),
}
WITHOUT_LENGTH = {
    **{f"piped wav {size:x}": lambda size=size: piped_wav(size) for size in (0, 0x7FFFF000, 0x7FFFFFFF, 0xFFFFFFFF)},
    "mp3 without a header": made("mp3", "libmp3lame", write_xing="0"),
    "a browser's webm": made("webm", "libopus", 48000, live="1"),
}


@cache
def file_of(kind):
    return (WITH_LENGTH | WITHOUT_LENGTH)[kind]()


@pytest.mark.parametrize("kind", [*WITH_LENGTH, *WITHOUT_LENGTH])
def test_a_whole_file_reads_as_its_sound(kind, capfd):
    samples, middle = samples_of(file_of(kind)), sweep(RATE)[RATE : 2 * RATE]
    assert samples.dtype == np.float32
    assert -0.01 < len(samples) / RATE - SECONDS < 0.15
    # Some codecs start late, where their container cannot say by how much.
    delay = np.correlate(samples[RATE : 2 * RATE + 1200], middle).argmax()
    assert np.abs(samples[RATE + delay : 2 * RATE + delay] - middle).mean() < 0.04
    assert not capfd.readouterr().err


@pytest.mark.parametrize("kind", WITH_LENGTH)
def test_a_cut_file_is_refused(kind, capfd):
    data = file_of(kind)
    for length in (5, 30, *(int(share * len(data)) for share in (0.2, 0.5, 0.8))):
        with pytest.raises(InputError, match="cut off"):
            samples_of(data[:length])
    assert not capfd.readouterr().err


@pytest.mark.parametrize("kind", ["wav", "flac", "mp3", "webm"])
def test_a_cut_between_two_packets_is_seen(kind):
    with av.open(io.BytesIO(file_of(kind))) as container:
        starts = [packet.pos for packet in container.demux() if packet.size]
    with pytest.raises(InputError, match=r"cut off or damaged \(it (ends|declares)"):
        samples_of(file_of(kind)[: starts[len(starts) // 2]])


@pytest.mark.parametrize("kind", ["wav", "flac", "m4a with its index last", "opus", "webm"])
def test_a_tag_at_the_end_is_no_damage(kind):
    assert np.array_equal(samples_of(file_of(kind) + ID3V1), samples_of(file_of(kind)))


def test_a_size_past_what_a_disk_can_seek_is_no_fault_of_the_disk(tmp_path, capfd):
    data = file_of("rf64")
    (path := tmp_path / "a.wav").write_bytes(data[:28] + struct.pack("<Q", 1 << 55) + data[36:])
    assert np.array_equal(samples_of(path), samples_of(data))
    assert not capfd.readouterr().err


def test_joined_mp3s_are_read_through():
    data = file_of("mp3 with a cover") + file_of("mp3") + file_of("mp3 at 8 kHz") + b"APETAGEX" + bytes(500)
    assert len(samples_of(data)) / RATE == pytest.approx(3 * SECONDS, abs=0.5)


def test_an_mp3_whose_bit_rate_rises_has_no_false_length():
    """From the first frames, FFmpeg guesses at several times the true duration."""
    data = with_options("mp3", "libmp3lame", np.pad(tones(4), (4 * RATE, 0)), VARIABLE, write_xing="0")
    with av.open(io.BytesIO(data)) as container:
        assert container.duration > 12 * av.time_base
    assert len(samples_of(data)) / RATE == pytest.approx(8, abs=0.15)


@pytest.mark.parametrize("rate", [RATE, 44100])
@pytest.mark.parametrize("channels", [2, 3, 6, 9])
def test_equal_channels_give_the_mono_samples(channels, rate):
    mono = (tones(0.5, rate=rate) * 32767).astype("<i2")[:, None]
    expected = samples_of(pcm_wav(mono, rate))
    assert np.array_equal(samples_of(pcm_wav(mono.repeat(channels, 1), rate)), expected)
    assert np.array_equal(samples_of((mono.repeat(channels, 1), rate)), expected)


def test_every_channel_is_heard():
    frames = np.kron(np.eye(6), np.full((100, 1), 6 * 4096)).astype("<i2")
    assert np.array_equal(samples_of(pcm_wav(frames)), np.full(600, 0.125))


@pytest.mark.parametrize(
    "name", ["TALK.WAV", "talk.mp3", "talk", "talk.m3u8", "~a", "-%d 語\n.ogg", "file:a", "\udcff.wav"]
)
def test_a_name_changes_nothing(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_bytes(file_of("wav"))
    assert np.array_equal(samples_of(name), samples_of(file_of("wav")))


def test_the_forms_of_a_file(tmp_path):
    data, path = pcm_wav(np.arange(999, dtype="<i2")[:, None]), tmp_path / "a.wav"
    path.write_bytes(data)
    reading, writing = os.pipe()
    os.write(writing, data)
    os.close(writing)
    with tempfile.SpooledTemporaryFile() as upload, path.open("rb") as file, os.fdopen(reading):
        upload.write(data)
        upload.seek(0)
        forms = [path, bytearray(data), memoryview(data), file, upload, f"/dev/fd/{reading}"]
        for given in [*forms, {"bytes": data, "path": "gone.wav"}, {"bytes": None, "path": str(path)}]:
            sound = to_sound(*as_recordings(given))
            for _ in range(2):
                assert np.array_equal(np.concatenate(list(sound.read())), np.arange(999) / 32768)


def test_the_forms_of_an_array():
    steps = np.arange(-128, 128)
    floats = (steps / 128).astype(np.float32)
    arrays = [floats.astype(kind) for kind in ("f2", ">f4", "f8")] + [floats.tolist(), floats[None], floats[:, None]]
    arrays += [(steps + 128).astype("u1"), (steps << 8).astype("i2"), (steps << 24).astype("i4")]
    arrays += [np.stack([2 * floats, 0 * floats]), torch.tensor(floats, requires_grad=True).bfloat16()]
    forms = [(array, RATE) for array in arrays] + [[floats, 16e3], (floats, np.int32(RATE))]
    for given in [*forms, *({key: floats, "sampling_rate": RATE} for key in ("array", "raw"))]:
        assert np.array_equal(samples_of(*as_recordings(given)), floats)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (b"", "is empty"),
        (b"<html>Not found</html>" * 50, "not a recording"),
        ("Not a sound.\r\n".encode("utf-16") * 500, "not a recording"),
        (np.random.default_rng(0).bytes(20000), "not a recording"),
        (with_pictures("mp4", None, count=2), "has no sound"),
        (pcm_wav(np.zeros((9, 1), "<i2"), 5), "at 5 Hz"),
        (pcm_wav(np.zeros((9, 65), "<i2")), "65 channels"),
        ("no such.wav", "No such file"),
        ("a\0.wav", "Cannot read"),
        ("https://127.0.0.1/a.wav", "opens no address"),
        (".", "is a folder"),
        (os.devnull, "is a device"),
        (io.StringIO("a"), 'the mode "rb"'),
        (np.zeros(9), "without its sampling rate"),
        ((RATE, np.zeros(9)), "in that order"),
        ((np.zeros(9), 16), "The sampling rate is 16"),
        ((np.zeros(9, np.int64), RATE), "must be floats"),
        (([[0.0], []], RATE), "must be floats"),
        ((np.zeros((80, 3000)), RATE), "over 64 channels"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isprintable() else "",
)
def test_what_is_no_recording_is_refused(given, message):
    with pytest.raises(InputError, match=message):
        samples_of(given)


def test_a_playlist_opens_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.mp3").write_bytes(file_of("mp3"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        for place in ("own.mp3", f"file://{tmp_path}/own.mp3", f"http://127.0.0.1:{port}/own.mp3"):
            playlists = {
                "m3u8": f"#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{place}\n#EXT-X-ENDLIST\n",
                "ffconcat": f"ffconcat version 1.0\nfile '{place}'\n",
                "mpd": '<MPD profiles="urn:mpeg:dash:profile:isoff-on-demand:2011" type="static"><Period>'
                f'<AdaptationSet mimeType="audio/mpeg"><Representation id="1"><BaseURL>{place}</BaseURL>'
                "</Representation></AdaptationSet></Period></MPD>",
                "sdp": f"v=0\nc=IN IP4 127.0.0.1\nm=audio {port} RTP/AVP 0\n",
            }
            for ending, text in playlists.items():
                (path := tmp_path / f"list.{ending}").write_text(text)
                for given in (path, text.encode()):
                    with pytest.raises(InputError, match="A playlist is not followed"):
                        samples_of(given)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_long_file_is_read_in_short_steps(tmp_path):
    (path := tmp_path / "long.wav").write_bytes(pcm_wav(np.zeros((200 * 8000, 1), "<i2"), 8000))
    blocks = to_sound(path).read()
    tracemalloc.start()
    try:
        lengths, peak = list(map(len, blocks)), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert lengths == [5 * RATE] * 40
    assert peak < 3 << 20  # Whole, it would take 12 MB.


def test_without_pyav_only_samples_at_the_models_rate_are_read(monkeypatch):
    monkeypatch.setattr(sounds, "find_spec", lambda name: None)
    assert np.array_equal(samples_of((tones(1), RATE)), tones(1))
    for given in (b"RIFF", __file__, (tones(1), 8000)):
        with pytest.raises(InputError, match=r'pip install "samewise\[audio\]"'):
            to_sound(given)
