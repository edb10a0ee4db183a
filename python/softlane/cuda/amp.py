"""`softlane.amp`, with "cuda" filled in."""

from softlane import amp
from softlane._tensor import kinds

__all__ = ["GradScaler", "autocast"]


class autocast(amp.autocast):
    """`softlane.autocast("cuda")`."""

    def __init__(self, enabled: bool = True, dtype: kinds.dtype | None = None) -> None:
        super().__init__("cuda", dtype, enabled)


class GradScaler(amp.GradScaler):
    """`softlane.GradScaler("cuda")`."""

    def __init__(
        self,
        init_scale: float = 65536.0,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        super().__init__(
            "cuda", init_scale, growth_factor, backoff_factor, growth_interval, enabled
        )
