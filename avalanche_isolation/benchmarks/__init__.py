"""Avalanche benchmarks from named streams and from your own images and texts."""

from typing import TYPE_CHECKING

from avalanche_isolation._lazy import lazy_names

if TYPE_CHECKING:
    from .appending import appended_benchmark
    from .generators import heterogeneous_benchmark, named_benchmark
    from .online import online_stream
    from .preparation import prepare
    from .preview import contact_sheet, describe
    from .sequences import texts_of

__all__ = [
    "appended_benchmark",
    "contact_sheet",
    "describe",
    "heterogeneous_benchmark",
    "named_benchmark",
    "online_stream",
    "prepare",
    "texts_of",
]
__getattr__, __dir__ = lazy_names(
    __name__,
    "generators",
    appended_benchmark="appending",
    contact_sheet="preview",
    describe="preview",
    online_stream="online",
    prepare="preparation",
    texts_of="sequences",
)
