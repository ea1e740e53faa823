"""The requests of one comparison, and transformers' answers to them."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch

from samewise.backends import torch_support
from samewise.backends.transformers.loading import load_checkpoint, load_tokenizer_of
from samewise.compare import reference
from samewise.compare.adapted import require_peft, with_adapter
from samewise.compare.judge import Completion, Verdict, judge
from samewise.compare.results import Case, Divergence, Likely
from samewise.errors import InputError, LoadError, first_line
from samewise.frontend.input_processor import InputProcessor
from samewise.frontend.model_spec import ModelSpec
from samewise.settings.explanation import Explanation
from samewise.settings.layers import values_of
from samewise.settings.options import read_options
from samewise.tokenization.ambiguity import replace_ids, settle

CANDIDATES = 3

# These shape what is shown, or the prompt, and not the search.
_PRESENTATION = (
    "logprobs",
    "prompt_logprobs",
    "logprobs_mode",
    "skip_special_tokens",
    "include_stop_str_in_output",
    "truncate_prompt_tokens",
    "truncation_side",
    "src_lang",
    "tgt_lang",
    "The prefix",
)


class Question(NamedTuple):
    prompt: str
    text: str
    """With the task's prefix."""
    token_ids: list[int]
    history: list[int]
    is_edited: bool
    """Whether a setting cut the ids or marked their language, so that the reference takes them as they are."""
    explanation: Explanation


class Baseline:
    """Making one checks the model's files and the settings. The weights load on first use."""

    def __init__(
        self,
        model: str,
        prompts: Sequence[str],
        options: Mapping[str, Any],
        settings: Mapping[str, Any],
        original: str | None = None,
    ) -> None:
        """`original` gives the reference its weights and tokenizer. The settings are the model's on both sides."""
        self.name, self.settings, self.notes = model, dict(settings), []
        self.options = read_options(options)
        self.spec = ModelSpec(model, self.options)
        self.original = self._checked_original(original) if original else None
        if self.spec.checkpoint.quantized_format and not original:
            self.notes.append(
                "The reference runs this checkpoint's own weights, dequantized. To see what their rounding costs, "
                "name the model that it was made from with --original."
            )
        self.notes += notes_on(self.spec)
        processor = InputProcessor(self.spec)
        params = processor.resolve(None, settings, "text")
        sampling_source = params.settings["do_sample"].source
        if params.do_sample and sampling_source == "request":
            raise InputError(
                "compare cannot judge samples, since transformers draws with another generator. "
                "Leave out the sampling settings."
            )
        if params.do_sample:
            self.settings |= {"do_sample": False} | ({} if params.num_beams > 1 else {"n": 1})
            self.notes.append(
                f"Sampling ({sampling_source}) is off for the comparison, since the two sides draw differently."
            )
        self.questions = []
        for prompt, request in zip(prompts, processor.process(prompts, None, self.settings), strict=True):
            explanation = processor.explain(prompt, None, self.settings, "text")
            lost = [
                entry
                for entry in explanation.request_for("transformers").inexpressible
                if not entry.startswith(_PRESENTATION)
            ]
            if lost:
                raise InputError(
                    f"transformers cannot run this request, so there is nothing to compare with: {lost[0]}"
                )
            ids, resolved = request.source_ids or request.prompt_ids, request.params
            is_edited = resolved.truncate_prompt_tokens is not None or bool(resolved.src_lang or resolved.tgt_lang)
            self.questions.append(
                Question(prompt, request.text or prompt, ids, request.prompt_ids, is_edited, explanation)
            )

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer_of((self.original or self.spec).checkpoint.tokenizer_files)

    @cached_property
    def model(self) -> Any:
        return self.load("float32")

    @cached_property
    def runs(self) -> list[reference.Run]:
        return self.run(self.model)

    def load(self, dtype: str) -> Any:
        checkpoint = (self.original or self.spec).checkpoint
        device = torch_support.open_device(self.options.device or "cpu", self.options.threads)
        return with_adapter(load_checkpoint(checkpoint.files, dtype, device), checkpoint)

    def run(self, model: Any) -> list[reference.Run]:
        try:
            # A first call pays for PyTorch's set-up.
            self.logits(model, self.questions[0], [])
            return [
                reference.generate(
                    model,
                    self.tokenizer,
                    self._their_ids(question),
                    question.explanation.request_for("transformers").request,
                )
                for question in self.questions
            ]
        except (ValueError, RuntimeError, IndexError) as error:
            raise LoadError(f"transformers fails on {self.name} with these settings ({first_line(error)}).") from error

    def logits(self, model: Any, question: Question, output: list[int]) -> Any:
        """For the token after `output`."""
        return self.all_logits(model, question, output)[-1]

    def all_logits(self, model: Any, question: Question, output: list[int]) -> Any:
        """After each token that the decoder reads."""
        history = question.history + output
        inputs = (
            {"input_ids": question.token_ids, "decoder_input_ids": history}
            if self.spec.dims.has_encoder
            else {"input_ids": history}
        )
        with torch.no_grad():
            return model(
                **{name: torch.tensor([ids], device=model.device) for name, ids in inputs.items()}, use_cache=False
            ).logits[0]

    def texts(self, outputs: Sequence[Completion]) -> list[str]:
        return [self.tokenizer.decode(output.token_ids, skip_special_tokens=True) for output in outputs]

    def case(self, index: int) -> Case:
        return Case(self.questions[index].prompt, self.texts(self.runs[index].outputs))

    def settle(self, case: Case, index: int, outputs: Sequence[Completion]) -> None:
        """Judges the outputs. The caller adds its own side's likeliest tokens to a divergence."""
        question, run = self.questions[index], self.runs[index]
        if question.token_ids != self._their_ids(question):
            case.error = (
                f"The prompt's ids are {question.token_ids}, and transformers' are {self._their_ids(question)}."
            )
            return
        case.verdict = verdict = judge(run, outputs)
        if verdict.passes and not all(map(partial(self.reads_as, question), outputs, case.texts)):
            case.verdict, case.error = (
                Verdict("different"),
                "The token ids match, but the text is not what they decode to.",
            )
            return
        if verdict.sequence is None or verdict.position is None or verdict.margin is None:
            return
        ours, theirs = (side[verdict.sequence].token_ids for side in (outputs, run.outputs))
        values, tokens = self.logits(self.model, question, ours[: verdict.position]).log_softmax(0).topk(CANDIDATES)
        ours_text, their_text = (
            self.spell(ids[verdict.position]) if verdict.position < len(ids) else None for ids in (ours, theirs)
        )
        case.divergence = Divergence(
            ours_text, their_text, [], list(map(Likely, map(self.spell, tokens.tolist()), values.tolist()))
        )

    def reads_as(self, question: Question, output: Completion, text: str) -> bool:
        """Whether transformers decodes the output to this text, give or take a stop and a stripped first space."""
        settings, ids = values_of(question.explanation.settings), output.token_ids
        forms = [ids, ids[:-1]] if ids and ids[-1] in (settings.stop_token_ids or ()) else [ids]
        decode = partial(self.tokenizer.decode, skip_special_tokens=settings.skip_special_tokens)
        wholes = list(map(decode, forms))
        if not self.spec.dims.has_encoder:
            # After the prompt, WordPiece's ##ing reads as ing.
            prompt, joined = decode(question.history), (decode(question.history + form) for form in forms)
            wholes += [whole.removeprefix(prompt) for whole in joined if whole.startswith(prompt)]
        stops = [(whole, stop) for whole in wholes for stop in settings.stop or () if stop in whole]
        readings = [whole[: whole.find(stop) + kept] for whole, stop in stops for kept in (0, len(stop))] or wholes
        return any(text in (reading, " " * self.spec.tokenizer.strips_first_space + reading) for reading in readings)

    def spell(self, token: int) -> str:
        return self.spec.tokenizer.token_text(token)

    def _checked_original(self, name: str) -> ModelSpec:
        own = replace(self.options, revision=None, gguf_file=None, quantization=None, backend="auto")
        if not self.options.tokenizer:
            own = replace(own, tokenizer_revision=None)
        original = ModelSpec(name, own)
        sizes = (replace(spec.dims, vocab_size=0, max_positions=0) for spec in (self.spec, original))
        if (
            self.spec.family and original.family and len(set(sizes)) > 1
        ) or original.dims.has_encoder != self.spec.dims.has_encoder:
            raise InputError(f"{self.name} has other layers than {name}. Give the model that it was made from.")
        return original

    def _their_ids(self, question: Question) -> list[int]:
        if question.is_edited:
            return question.token_ids
        replaced = self._replaced_ids
        return replace_ids(list(self.tokenizer(question.text, verbose=False).input_ids), replaced)

    @cached_property
    def _replaced_ids(self) -> dict[int, int]:
        """Where transformers' tokenizer goes by chance, it is settled as ours, which has warned of that."""
        pipeline = getattr(self.tokenizer, "backend_tokenizer", None)
        return settle(pipeline, self.name, logging.DEBUG) if pipeline else {}


def notes_on(spec: ModelSpec) -> list[str]:
    """How the two sides' weights differ."""
    notes = []
    if adapter := spec.checkpoint.adapter_files:
        require_peft()
        notes.append(f"The reference is PEFT's model with the adapter {adapter.name}, unmerged.")
    if quantization := spec.options.quantization:
        notes.append(f"samewise runs in {quantization} and the reference does not, so answers may differ.")
    return notes


def speed(runs: Sequence[reference.Run]) -> float:
    return sum(len(output.token_ids) for run in runs for output in run.outputs) / sum(run.seconds for run in runs)
