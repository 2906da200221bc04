"""The user's choice of kernel and tile size on an accelerator. It is part of `jit`'s cache key."""

import contextlib
import math
from collections.abc import Iterator
from typing import Literal, NamedTuple, get_args

import jax

Kernel = Literal["xla", "hopper", "interpret"]


class Tuning(NamedTuple):
    kernel: Kernel = "xla"
    tile_scale: float = 1.0


_context = jax.make_user_context(Tuning())


def current() -> Tuning:
    """The settings that the running call is being compiled under."""
    return _context.value


@contextlib.contextmanager
def tuning(kernel: Kernel = "xla", tile_scale: float = 1.0) -> Iterator[None]:
    """Choose how exact Gaussian sums run on an accelerator. The accuracy bound is the same for every choice.

    The choice is read when a function is compiled, so put the block around the call of a jitted function and
    not inside its body. A function that was compiled under another choice is compiled again.

    Args:
        kernel: "xla" is plain XLA. "hopper" takes the Mosaic GPU kernels where the code is compiled for a GPU,
            which must then be an H100 or H200. "interpret" runs those kernels in Pallas's interpreter, for tests.
            Both need JAX 0.11.2 or newer.
        tile_scale: Multiplies the number of pairs in a tile on an accelerator. Plain XLA on a CPU ignores it.

    Example:
        >>> with pr.tuning(kernel="hopper"):
        ...     values = pr.density.fit_parzen([0.0, 1.0, 3.0], 0.5).logpdf([2.0])
    """
    if kernel not in get_args(Kernel):
        raise ValueError(f"kernel must be one of {get_args(Kernel)}, not {kernel!r}.")
    if not 0 < tile_scale < math.inf:
        raise ValueError(f"tile_scale must be a positive number, not {tile_scale!r}.")
    with _context(Tuning(kernel, float(tile_scale))):
        yield
