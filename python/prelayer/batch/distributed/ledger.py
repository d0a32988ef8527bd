"""Counts the deaths of workers that each request was present at. Ray would retry a fatal batch for ever."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy


class Ledger:
    """Workers go by their actor's id, which outlasts a restart, and requests by a key that outlasts a retry."""

    def __init__(self) -> None:
        self._running: defaultdict[str, Counter[Hashable]] = defaultdict(Counter)
        self._deaths: Counter[Hashable] = Counter()
        self._loads: Counter[str] = Counter()

    def start(self, worker: str) -> int:
        """Charges what it ran in its last life. Returns how many times in a row it has died while loading."""
        self._deaths.update(self._running.pop(worker, Counter()).keys())
        self._loads[worker] += 1
        return self._loads[worker] - 1

    def loaded(self, worker: str) -> None:
        del self._loads[worker]

    def deaths(self, keys: Sequence[Hashable]) -> list[int]:
        return [self._deaths[key] for key in keys]

    def begin(self, worker: str, keys: Sequence[Hashable]) -> None:
        self._running[worker].update(keys)

    def end(self, worker: str, keys: Sequence[Hashable]) -> None:
        self._running[worker] -= Counter(keys)
        for key in keys:
            del self._deaths[key]


def beside_driver(kind: type[Ledger]) -> Any:
    """An actor on the one node that the job cannot outlive. It ends with the driver at the latest."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    return ray.remote(kind).options(num_cpus=0, scheduling_strategy=here).remote()
