import logging
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from samewise.engine.cache import Cache, pages_for
from samewise.engine.group import Group, Progress
from samewise.engine.lifecycle import Lifecycle
from samewise.errors import GenerationError, first_line
from samewise.plan import PAGE_TOKENS, Choice, Pick, Runner, StepPlan

_log = logging.getLogger("samewise")


@dataclass(frozen=True)
class Limits:
    rows: int
    step_tokens: int
    """A step takes no more work once it has this many. A source, or a group's next tokens, is never split."""
    reuses_prefixes: bool = True
    speculates: bool = True


@dataclass(frozen=True)
class Pending:
    """A change that runs after every group added before it, and before any added later."""

    run: Callable[[], None]
    is_cancelled: Callable[[], bool]


@dataclass(slots=True)
class _Turn:
    """A group's part in a step: its picks start with those on the prompt, and end with one for each guess."""

    group: Group
    prompt_picks: int
    picks: int
    advances: bool
    draft: Sequence[int]


class Scheduler:
    """Continuous batching. The oldest groups are served first, and the youngest give way when pages run out."""

    def __init__(self, runner: Runner, limits: Limits) -> None:
        self.runner, self._limits = runner, limits
        self.cache = Cache(runner, limits.reuses_prefixes)
        self.lifecycle = Lifecycle(runner, self.cache)
        self.held: deque[Group | Pending] = deque()
        """A change that waits for the groups before it to finish, and everything that came after it."""
        self.waiting: deque[Group] = deque()
        self.running: list[Group] = []
        self.steps = self.preemptions = self.right_guesses = 0
        self._budget = self._position = self._spare = 0
        self._news: deque[tuple[Group, Progress]] = deque()

    @property
    def has_work(self) -> bool:
        return bool(self.running or self.waiting or self.held or self.cache.plan.released or self._news)

    def add(self, groups: Sequence[Group]) -> None:
        if self.held:
            self.held += groups
        elif refusal := self.lifecycle.refusal:
            self._fail(list(groups), GenerationError(refusal))
        else:
            self.waiting += groups

    def drop_cancelled(self) -> None:
        entries, self.held = self.held, deque()
        for entry in entries:
            if isinstance(entry, Group):
                self.add([entry])
            elif not entry.is_cancelled():
                self.held.append(entry)

    def abort(self, groups: Collection[Group]) -> None:
        """Groups that have finished are passed over."""
        aborted = set(groups)
        self.waiting = deque(group for group in self.waiting if group not in aborted)
        self.held = deque(entry for entry in self.held if entry not in aborted)
        for group in aborted.intersection(self.running):
            self._remove(group)

    def fail_all(self, error: GenerationError) -> None:
        self._fail([*self.running, *self.waiting, *(entry for entry in self.held if isinstance(entry, Group))], error)

    def step(self) -> None:
        if self.held and not (self.running or self.waiting or self.cache.plan.released):
            self._make_change()
        try:
            turns = self._plan()
            plan, self.cache.plan = self.cache.plan, StepPlan()
            # Only now, so that the listeners' threads take the GIL while the runner has no need of it.
            self._tell()
            choices = self.runner.step(plan) if turns or plan.released else []
        except Exception as cause:
            self._recover(cause)
            return
        self.steps += bool(turns)
        first = 0
        for turn in turns:
            self._advance(turn, choices[first : first + turn.picks])
            first += turn.picks

    def _make_change(self) -> None:
        self._tell()
        entries, self.held = self.held, deque()
        while entries and not (self.waiting and isinstance(entries[0], Pending)):
            if isinstance(entry := entries.popleft(), Group):
                self.add([entry])
            else:
                entry.run()
        self.held = entries

    def _tell(self) -> None:
        while self._news:
            group, progress = self._news.popleft()
            group.listener(progress)

    def _plan(self) -> list[_Turn]:
        self._budget, self._position = self._limits.step_tokens, 0
        self._spare = self._count_spare_tokens()
        turns: list[_Turn] = []
        preemptions = self.preemptions
        while len(turns) < len(self.running) and self._budget > 0:
            group = self.running[len(turns)]
            if self.cache.has_room(group, length := group.length):
                turns.append(self._schedule(group, length))
            else:
                self._preempt_youngest()
        rows = sum(group.search.request.rows for group in self.running) if self.waiting else 0
        while (
            self.waiting and self._budget > 0 and preemptions == self.preemptions and self._fits(self.waiting[0], rows)
        ):
            group = self.waiting.popleft()
            self.running.append(group)
            rows += group.search.request.rows
            turns.append(self._admit(group))
        return turns

    def _count_spare_tokens(self) -> int:
        """How many guesses the step can carry for next to nothing."""
        if self.waiting or len(self.running) >= (spare := self.runner.free_tokens) or not self._limits.speculates:
            return 0
        for group in self.running:
            spare -= len(group.rows)
        return min(spare, PAGE_TOKENS, self._budget - 1)

    def _fits(self, group: Group, rows: int) -> bool:
        """With a page to spare for each row, so that it is not preempted at once. Any group fits alone."""
        request = group.search.request
        pages = pages_for(len(request.source or ())) + len(group.search.live) * pages_for(group.length)
        rows += request.rows
        return not self.running or (rows <= self._limits.rows and pages + rows <= self.cache.pool.available)

    def _admit(self, group: Group) -> _Turn:
        encoded = self.cache.open(group)
        self._budget = max(self._budget - encoded, 1)
        self.cache.take_prefix(group, 0)
        if group.cached_tokens is None:
            group.weights_version = self.lifecycle.version
            group.metrics.first_scheduled_time = time.monotonic()
            group.cached_tokens = len(group.source.tokens) - encoded if group.source else group.rows[0].computed
        return self._schedule(group, group.length)

    def _schedule(self, group: Group, length: int) -> _Turn:
        """Rows catch up in chunks, and take their last tokens in one step, since the search needs all their choices."""
        search, rows, cache, behind = group.search, group.rows, self.cache, 0
        for row in rows:
            behind += length - row.computed
        advances = behind <= self._budget or behind <= len(rows) or not self.runner.paged
        picks: list[Pick] = []
        prompt_picks = 0
        for index, row in enumerate(rows):
            if not row.computed:
                cache.take_prefix(group, index)
            start = row.computed
            end = length if advances else min(length - 1, start + self._budget)
            if end == start:
                continue
            cache.extend(group, index, end)
            if search.prompt_logprobs is not None:
                scoring = search.prompt_picks(start, end, self._position)
                picks += scoring
                prompt_picks += len(scoring)
            self._position += end - start
            self._budget -= end - start
            if advances:
                picks += search.picks(index, self._position - 1)
        draft: Sequence[int] = ()
        if advances and self._spare > 0 and cache.pool.available > len(self.running):
            draft, checks = search.draft(self._spare, self._position)
            picks += checks
            if draft:
                cache.try_out(group, draft)
            self._position += len(draft)
            self._spare -= len(draft)
        cache.plan.picks += picks
        return _Turn(group, prompt_picks, len(picks), advances, draft)

    def _advance(self, turn: _Turn, choices: Sequence[Choice]) -> None:
        group, search, guessed = turn.group, turn.group.search, len(choices) - len(turn.draft)
        try:
            if turn.prompt_picks:
                search.take_prompt_choices(choices[: turn.prompt_picks])
            if turn.advances:
                self._take(group, choices[turn.prompt_picks : guessed])
            if not turn.draft:
                return
            for guess, choice in zip(turn.draft, choices[guessed:], strict=True):
                if not (search.live and search.has_chosen(guess)):
                    break
                self.right_guesses += 1
                self.cache.accept(group)
                self._take(group, [choice])
            self.cache.drop_guesses(group)
        except Exception as cause:
            self._report(group, Progress([], True, _as_generation_error(cause)))

    def _take(self, group: Group, choices: Sequence[Choice]) -> None:
        """One token for each row."""
        search = group.search
        group.metrics.token_times.append(time.monotonic())
        if (parents := search.advance(choices)) is not None:
            self.cache.branch(group, parents)
        if group.streams or not search.live:
            self._report(group, Progress(search.drain(), not search.live))

    def _report(self, group: Group, progress: Progress) -> None:
        if progress.finished:
            self._remove(group)
        if progress.pieces or progress.finished:
            self._news.append((group, progress))

    def _preempt_youngest(self) -> None:
        group = self.running[-1]
        if len(self.running) == 1:
            raise GenerationError("The request does not fit the cache. Raise kv_cache_memory_bytes.")
        self._remove(group)
        self.waiting.appendleft(group)
        self.preemptions += 1

    def _remove(self, group: Group) -> None:
        self.running.remove(group)
        self.cache.close(group)

    def _recover(self, cause: Exception) -> None:
        """A failed step leaves pages half written, so their groups fail and nothing is found again."""
        self.cache.plan = StepPlan()
        self.cache.forget()
        self._fail([*(self.running or self.waiting)], _as_generation_error(cause))

    def _fail(self, groups: list[Group], error: GenerationError) -> None:
        self.abort(groups)
        self._news += [(group, Progress([], True, error)) for group in groups]
        self._tell()


def _as_generation_error(cause: Exception) -> GenerationError:
    if isinstance(cause, GenerationError):
        return cause
    if isinstance(cause, MemoryError):
        error = GenerationError("The engine ran out of memory. Lower max_num_batched_tokens or kv_cache_memory_bytes.")
    else:
        _log.debug("The engine failed.", exc_info=cause)
        error = GenerationError(f"The engine failed ({type(cause).__name__}: {first_line(cause)}).")
    error.__cause__ = cause
    return error
