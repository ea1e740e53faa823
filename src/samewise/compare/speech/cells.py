"""Runs samewise and native PyTorch on the same recordings in each type, and judges both against float32."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from samewise.audio.recording import scan_at_once
from samewise.audio.sounds import to_sound
from samewise.audio.spectrogram import SAMPLE_RATE, Floats, Spectrogram
from samewise.backends import torch_support
from samewise.backends.transformers.loading import load_checkpoint, load_tokenizer_of
from samewise.compare.adapted import with_adapter
from samewise.compare.baseline import notes_on
from samewise.compare.results import Cell, Divergence, SpeechCase
from samewise.compare.speech.arguments import check_comparable
from samewise.compare.speech.reference import ReferenceTranscript, transcribe_reference
from samewise.compare.speech.transcript import Transcript, transcribe_watched
from samewise.compare.speech.verdict import judge_transcript
from samewise.errors import GenerationError, LoadError, first_line
from samewise.frontend.input_processor import InputProcessor
from samewise.frontend.model_spec import ModelSpec
from samewise.frontend.speech.processor import SpeechProcessor
from samewise.llm import LLM
from samewise.settings.options import read_options


class SpeechComparison:
    """Making one checks the model's files, the settings and the recordings."""

    def __init__(
        self, model: str, files: Sequence[str], options: Mapping[str, Any], settings: Mapping[str, Any]
    ) -> None:
        self._name, self._files, self._settings = model, files, settings
        self._spec = spec = ModelSpec(model, read_options(options))
        speech = SpeechProcessor(spec, InputProcessor(spec))
        self._params = speech.requests(1, settings)[0].params
        check_comparable(self._params)
        self._notes = [*notes_on(spec), *(str(notice) for notice in self._params.notices if notice.code != "inherited")]
        self._samples = [_decoded(file, speech.spectrogram) for file in files]
        self._tokenizer = load_tokenizer_of(spec.checkpoint.tokenizer_files)

    def cells(self, backends: Sequence[str], dtypes: Sequence[str]) -> Iterator[Cell]:
        spec, references = self._spec, self._run_transformers("float32")
        for dtype in dtypes:
            natives = references if dtype in ("auto", "float32") else self._run_transformers(dtype)
            for backend in backends:
                cases = list(map(self._case, self._files, self._samples, references, natives))
                engine = spec.backend.name if backend == "auto" else backend
                cell = Cell(self._name, engine, dtype, list(cases), notes=[*self._notes])
                cell.native_tokens_per_second = _speed(natives)
                # `device` names where PyTorch runs.
                device = None if backend == "cpu" else spec.options.device or "cpu"
                options = replace(spec.options, backend=backend, dtype=dtype, device=device)
                try:
                    with LLM(self._name, **vars(options)) as llm:
                        answers = [
                            self._answer(llm, *each) for each in zip(cases, self._samples, references, strict=True)
                        ]
                    cell.tokens_per_second = _speed(list(filter(None, answers)))
                except LoadError as error:
                    cell.error = str(error)
                yield cell

    def _run_transformers(self, dtype: str) -> list[ReferenceTranscript]:
        options, checkpoint = self._spec.options, self._spec.checkpoint
        device = torch_support.open_device(options.device or "cpu", options.threads)
        model = with_adapter(load_checkpoint(checkpoint.files, dtype, device), checkpoint)
        try:
            return [transcribe_reference(model, self._tokenizer, samples, self._params) for samples in self._samples]
        except (ValueError, RuntimeError, IndexError) as error:
            raise LoadError(f"transformers fails on {self._name} with these settings ({first_line(error)}).") from error

    def _case(self, file: str, samples: Floats, reference: ReferenceTranscript, native: Transcript) -> SpeechCase:
        case = SpeechCase(file, [reference.text], duration=len(samples) / SAMPLE_RATE, native_seconds=native.seconds)
        case.native, case.native_verdict = [native.text], judge_transcript(reference, native).verdict
        return case

    def _answer(self, llm: LLM, case: SpeechCase, samples: Floats, reference: ReferenceTranscript) -> Transcript | None:
        try:
            ours = transcribe_watched(llm, samples, self._settings)
        except GenerationError as error:
            case.error = str(error)
            return None
        finding = judge_transcript(reference, ours)
        case.texts, case.seconds, case.verdict, case.place = [ours.text], ours.seconds, finding.verdict, finding.place
        if finding.verdict.margin is not None:
            case.divergence = Divergence(self._spell(finding.token), self._spell(finding.reference_token), [], [])
        return ours

    def _spell(self, token: int | None) -> str | None:
        return None if token is None else self._spec.tokenizer.token_text(token)


def _decoded(file: str, spectrogram: Spectrogram) -> Floats:
    sound = to_sound(file)
    scan_at_once(sound, spectrogram)  # For its checks.
    return np.concatenate(list(sound.read()))


def _speed(transcripts: Sequence[Transcript]) -> float | None:
    seconds = sum(each.seconds for each in transcripts)
    return sum(each.num_tokens for each in transcripts) / seconds if seconds else None
