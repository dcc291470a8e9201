"""Keeping what a solution has assembled and factored, as far as a budget allows."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from infdim_bayes.fem.forms import Assemblable, Variable
from infdim_bayes.fem.pde.sources import Source
from infdim_bayes.fem.pde.time_grid import TimeGrid

MAX_ITEMS = 10_000
"""This bounds the number of small items, whose overhead the budget does not see. It was chosen by judgement."""


class Dependencies:
    """This tells which forms change with the state, the time or the source, and so how often each is assembled."""

    def __init__(
        self, states: Sequence[Variable], sources: Sequence[Source], time_grid: TimeGrid | None
    ) -> None:
        self.state_fields = {field for state in states for field in state.fields}
        self._set_by_sources = {target for source in sources for target in source.overrides}
        self._set_by_time = {time_grid.t, *time_grid.schedule} if time_grid else set()
        self._time_grid = time_grid
        self._changes: dict[
            Assemblable, tuple[bool, bool, bool, bool]
        ] = {}  # sweeps ask at every step and source

    def on_state(self, form: Assemblable) -> bool:
        """Return whether the form has the state, before or after the step."""
        return not self.state_fields.isdisjoint(form.inputs)

    def on_source(self, form: Assemblable) -> bool:
        """Return whether the form has a Constant or Function that a source sets."""
        return not self._set_by_sources.isdisjoint(form.inputs)

    def on_time(self, form: Assemblable) -> bool:
        """Return whether the form has t or something scheduled. The step's length does not count."""
        return not self._set_by_time.isdisjoint(form.inputs)

    def cache_key(self, form: Assemblable, step: int, source: int) -> Hashable:
        """Return a key that is equal for those steps and sources of one solution at which `form` has the same value."""
        if (changes := self._changes.get(form)) is None:
            has_length = self._time_grid is not None and self._time_grid.dt in form.inputs
            changes = self._changes[form] = (
                self.on_state(form),
                self.on_time(form),
                has_length,
                self.on_source(form),
            )
        on_state, on_time, has_length, on_source = changes
        if on_state:
            return step, source
        length = self._time_grid.length(step) if self._time_grid and has_length else None
        return step if on_time else None, length, source if on_source else None


class StepCache:
    """This caches items by their owner, such as a form, and a key. An item's `nbytes` is the same on all ranks.

    The first to come are kept. Beyond the budget, each owner has one item, which is rebuilt in place. Sweeps visit
    keys in cycles, for which dropping the oldest would keep nothing that is needed again.
    """

    def __init__(self, budget: float) -> None:
        self.budget = budget
        self._kept: dict[tuple[Hashable, Hashable], Any] = {}
        self._latest: dict[Hashable, tuple[Hashable, Any]] = {}

    def get(
        self,
        owner: Hashable,
        key: Hashable,
        build: Callable[[Any], Any],
        may_cache: Callable[[Any], bool] = bool,
    ) -> Any:
        """Return the item, which must be used at once.

        If it is not held, it comes from `build(recycled)`, whose argument is an item to overwrite, or None.
        """
        if (owner, key) in self._kept:
            return self._kept[owner, key]
        if owner in self._latest and self._latest[owner][0] == key:
            return self._latest[owner][1]
        item = build(self._latest.pop(owner, (None, None))[1])
        if item.nbytes <= self.budget and len(self._kept) < MAX_ITEMS and may_cache(item):
            self.budget -= item.nbytes
            self._kept[owner, key] = item
        else:
            self._latest[owner] = (key, item)
        return item

    def drain(self) -> Iterator[tuple[Hashable, Hashable, Any]]:
        """Give up every item, with its owner and key."""
        kept, latest, self._kept, self._latest = self._kept, self._latest, {}, {}
        yield from ((owner, key, item) for (owner, key), item in kept.items())
        yield from ((owner, key, item) for owner, (key, item) in latest.items())
