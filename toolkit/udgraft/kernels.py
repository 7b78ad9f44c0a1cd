"""The decorator that compiles every numba kernel."""

from collections.abc import Callable
from typing import Any

from numba import njit


def compile_kernel[F: Callable[..., Any]](**options: Any) -> Callable[[F], F]:
    """Return an `njit` decorator that releases the GIL and caches to disk where possible."""

    def compile_function(function: F) -> F:
        try:
            return njit(cache=True, nogil=True, **options)(function)
        except RuntimeError:  # No cache directory is writable, as in a read-only image.
            return njit(nogil=True, **options)(function)

    return compile_function
