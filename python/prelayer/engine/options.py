"""The engine's settings. `LLM` and `integrations.serving.generate` describe them."""

import dataclasses

from prelayer._checks import bounded


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    max_batch_tokens: int | None = None
    max_cache_tokens: int | None = None
    page_size: int | None = None
    max_row_sets: int = 256
    max_adapters: int = 64
    compile: bool = False
    job_tokens: int | None = None  # all that the engine will ever hold, where that is known

    def __post_init__(self) -> None:
        for name in ("max_row_sets", "max_adapters"):
            bounded(name, getattr(self, name), 1)
        for name, low in (("max_batch_tokens", 1), ("max_cache_tokens", 1), ("page_size", 4)):
            if getattr(self, name) is not None:
                bounded(name, getattr(self, name), low)
