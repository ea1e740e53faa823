import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import count
from typing import TYPE_CHECKING, Any, NamedTuple

from samewise.decoding import Request
from samewise.engine import pages_for
from samewise.errors import InputError, brief
from samewise.frontend.inputs import ChatStyle, Input, read_chat, read_prompt, read_single
from samewise.frontend.job import Job
from samewise.frontend.profile import Profile
from samewise.frontend.translation import settle_languages, source_prefix
from samewise.plan import PAGE_TOKENS
from samewise.settings import SamplingParams, Setting, notices
from samewise.settings.explanation import Explanation, Surroundings, explain
from samewise.settings.layers import Use
from samewise.settings.lengths import Room, fit_lengths
from samewise.settings.resolve import Resolution, resolve

if TYPE_CHECKING:
    from samewise.decoding.grammar import Grammar, Vocabulary

Params = SamplingParams | Sequence[SamplingParams | None] | None

TRUNCATION_NOTICE = "The prompt was cut"

_SEED_BITS = 53  # What a JSON reader keeps of a number.
_CHECKED_STOPS = 16
_TRUNCATE = "Shorten it, or pass truncate_prompt_tokens=-1"


class Plan(NamedTuple):
    """What prompts with the same settings share."""

    resolution: Resolution
    notices: list[str]
    grammar: "Grammar | None"


class Planner:
    """Turns a call into jobs, or refuses all of it. `pages` is the size of the engine's pool, if there is an engine."""

    def __init__(self, profile: Profile, pages: int | None = None, seed: int | None = None) -> None:
        self._profile, self._pages = profile, pages
        self._seeds = random.SystemRandom() if seed in (None, -1) else random.Random(str(seed))
        self._ids = count()
        self._vocabulary = lru_cache(maxsize=4)(self._build_vocabulary)

    def completions(
        self, prompts: Sequence[Any], params: Params, keywords: Mapping[str, Any], use: Use = "text"
    ) -> list[Job]:
        return self._jobs(prompts, params, keywords, use, partial(self.job, style=None))

    def chats(
        self, conversations: Sequence[Any], params: Params, keywords: Mapping[str, Any], style: ChatStyle
    ) -> list[Job]:
        return self._jobs(conversations, params, keywords, "chat", partial(self.job, style=style))

    def scorings(self, prompts: Sequence[Any], targets: Sequence[Any], keywords: Mapping[str, Any]) -> list[Job]:
        """Each target goes on the end of the history, and `scores_from` marks where it starts."""
        profile = self._profile

        def job(pair: tuple[Any, Any], plan: Plan) -> Job:
            given = read_prompt(profile, pair[0])
            target = read_single(profile, pair[1], special_tokens=profile.shape.has_encoder, is_target=True)
            given.notices += target.notices
            language, ids = plan.resolution["tgt_lang"], target.token_ids
            return self._job(given, plan, profile.tokenizer.languages.marked(ids, language) if language else ids)

        return self._jobs(list(zip(prompts, targets, strict=True)), None, keywords, "text", job)

    def explain(self, prompt: Any, params: SamplingParams | None, keywords: Mapping[str, Any], use: Use) -> Explanation:
        plan, profile = self.plan(params, keywords, use), self._profile
        settings: Mapping[str, Setting] = plan.resolution.settings
        remarks = plan.notices
        if prompt is not None:
            conversation = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            job = self.job(conversation, plan, ChatStyle()) if use == "chat" else self.job(prompt, plan, None)
            settings, remarks = job.request.settings, job.notices
        words = plan.resolution["bad_words"]
        model = Surroundings(
            list(profile.tasks),
            profile.prefix,
            profile.shape.has_encoder,
            profile.tokenizer.word_ids(words) if words else [],
        )
        return explain(plan.resolution, settings, remarks, model)

    def job(self, prompt: Any, plan: Plan, style: ChatStyle | None) -> Job:
        """For a conversation if there is a style. A sampled one still needs `with_seed`."""
        return self._job(read_chat(self._profile, prompt, style) if style else read_prompt(self._profile, prompt), plan)

    def _jobs(
        self,
        items: Sequence[Any],
        params: Params,
        keywords: Mapping[str, Any],
        use: Use,
        job: Callable[[Any, Plan], Job],
    ) -> list[Job]:
        if not isinstance(params, list | tuple):
            plans = [self.plan(params, keywords, use)] * len(items)
        elif len(params) == len(items):
            plans = [self.plan(each, keywords, use) for each in params]
        else:
            raise InputError(
                f"There are {len(params)} SamplingParams for {len(items)} prompts. Give one for all, or one for each."
            )
        jobs = []
        for index, (item, plan) in enumerate(zip(items, plans, strict=True)):
            try:
                jobs.append(job(item, plan))
            except InputError as error:
                numbered = InputError(f"Prompt {index + 1} of {len(items)}: {error}" if len(items) > 1 else str(error))
                numbered.prompt_index, numbered.reason = index, str(error)
                raise numbered from error.__cause__
        # Last, so that a refused call uses up no seeds.
        return [with_seed(job, lambda: self._seeds.getrandbits(_SEED_BITS)) for job in jobs]

    def plan(self, params: Any, keywords: Mapping[str, Any], use: Use) -> Plan:
        if not isinstance(params, SamplingParams | None):
            raise InputError(
                f"sampling_params must be a samewise.SamplingParams, not {brief(params)}. Keywords work too."
            )
        defaults = self._profile.defaults
        resolution = resolve(defaults, params, keywords, use)
        if defaults.has_encoder or resolution["src_lang"] or resolution["tgt_lang"]:
            settle_languages(resolution, self._profile.tokenizer)
        remarks = notices.describe(resolution, defaults, from_object=params is not None)
        for stop in (resolution["stop"] or ())[:_CHECKED_STOPS]:
            if not self._profile.tokenizer.can_write(stop):
                remarks.append(f"The stop string {brief(stop)} has no effect: this model cannot write it.")
        return Plan(resolution, remarks, self._grammar(resolution, use))

    def _grammar(self, resolution: Resolution, use: Use) -> "Grammar | None":
        if not resolution["structured_outputs"]:
            return None
        if resolution["ignore_eos"] or not resolution["eos_token_id"]:
            raise InputError("structured_outputs needs an EOS to end on. Leave out ignore_eos, or give eos_token_id.")
        profile = self._profile
        starts_text = profile.shape.has_encoder or use == "chat"
        vocabulary = self._vocabulary(tuple(resolution["eos_token_id"]))
        return vocabulary.compile(
            resolution["structured_outputs"], leading_space=starts_text and profile.tokenizer.strips_first_space
        )

    def _build_vocabulary(self, eos: tuple[int, ...]) -> "Vocabulary":
        from samewise.decoding.grammar import Vocabulary

        return Vocabulary(self._profile.tokenizer, self._profile.shape.vocabulary, eos)

    def _job(self, given: Input, plan: Plan, target: list[int] | None = None) -> Job:
        profile, resolution = self._profile, plan.resolution
        rollout, length = profile.defaults.rollout, resolution.layer_of("max_tokens", "max_length")
        if rollout and not rollout.has_length and length.source == "default":
            raise InputError(
                "In rollout mode a length must be given. Pass max_tokens, "
                "or set up the engine with rollout_max_tokens or max_model_len."
            )
        prefix = source_prefix(resolution, profile.tokenizer, given.token_ids)
        ids = prefix + self._truncate(given, resolution, len(target or ()), len(prefix))
        if resolution["src_lang"]:
            ids = profile.tokenizer.languages.marked(ids, resolution["src_lang"])
        if not ids:
            raise InputError("The prompt is empty, and this model has nothing to start from. Give it some text.")
        source, history = (ids, self._decoder_prompt(given, resolution)) if profile.shape.has_encoder else (None, ids)
        if source and len(source) > profile.context:
            fix = _TRUNCATE + ("" if profile.shape.context_is_fixed else ", or raise max_model_len")
            raise InputError(f"The source has {len(source)} tokens, and the limit is {profile.context}. {fix}.")
        scores_from, history = 1 if target is None else len(history), history + (target or [])
        lengths, remarks = fit_lengths(resolution, len(history), self._room(source, resolution.rows))
        settings = resolution.settings | lengths
        request = Request(
            profile.tokenizer,
            profile.shape.vocabulary,
            source,
            history,
            settings,
            resolution.rows,
            given.continues_text,
            plan.grammar,
            scores_from,
        )
        return Job(str(next(self._ids)), given.text, request, [*plan.notices, *given.notices, *remarks])

    def _truncate(self, given: Input, resolution: Resolution, reserved: int, prefix: int) -> list[int]:
        profile, length = self._profile, resolution["truncate_prompt_tokens"]
        if length is None:
            return given.token_ids
        if length == -1:
            length = (
                profile.context
                if profile.shape.has_encoder
                else max(_prompt_room(resolution, profile.context) - reserved, 1)
            )
        side = resolution["truncation_side"] or profile.tokenizer.truncation_side
        ids = profile.tokenizer.truncate(given.token_ids, length - prefix, side)
        if len(ids) < len(given.token_ids):
            given.notices.append(
                f"{TRUNCATION_NOTICE} on the {side}, from {len(given.token_ids)} tokens to {len(ids)}."
            )
        return ids

    def _decoder_prompt(self, given: Input, resolution: Resolution) -> list[int]:
        start = resolution["decoder_start_token_id"]
        start = resolution["bos_token_id"] if start is None else start
        if start is None:
            raise InputError(
                f"{self._profile.files.name} names no token to start its decoder. Give decoder_start_token_id."
            )
        return given.decoder_ids if given.decoder_ids[:1] == [start] else [start, *given.decoder_ids]

    def _room(self, source: list[int] | None, rows: int) -> Room:
        context = self._profile.context
        if source:
            room = Room(context, "the decoder's context", "Ask for fewer tokens, or shorten the decoder's prompt.")
        else:
            room = Room(context, "the context", f"{_TRUNCATE}, or ask for fewer tokens.")
        if self._pages is not None:
            tokens = max(self._pages - pages_for(len(source or ())), 0) // rows * PAGE_TOKENS
            if tokens < context:
                sharing = f"{rows} sequences" if rows > 1 else "this request"
                return Room(
                    tokens,
                    f"the cache's room, for {sharing},",
                    "Raise kv_cache_memory_bytes, or ask for less.",
                    is_context=False,
                )
        return room


def with_seed(job: Job, draw: Callable[[], int]) -> Job:
    request = job.request
    if not request["do_sample"] or request["seed"] not in (None, -1):
        return job
    return replace(job, request=replace(request, settings={**request.settings, "seed": Setting(draw(), "default")}))


def _prompt_room(resolution: Resolution, context: int) -> int:
    """The longest prompt of a decoder-only model that leaves room for the output."""
    layer, least = resolution.layer_of("max_tokens", "max_length"), resolution.settings["min_tokens"]
    room = context - (least.value if least.source == "request" else 0)
    if "max_tokens" not in layer.values:
        return int(min(layer.values["max_length"] - 1, context - 1, room))
    wanted = layer.values["max_tokens"]
    # An inherited length shrinks, and must not push out the whole prompt.
    return int(
        min(
            room,
            context - (1 if wanted is None else wanted if layer.source == "request" else min(wanted, context // 2)),
        )
    )
