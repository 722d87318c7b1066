"""Winograd's transforms of a patch's pixels, of a filter's taps, and of their products.

F(2, 3) interpolates at 0, 1, -1 and infinity, and F(4, 3) also at 2 and -2. The latter's taps are 24 times the usual
ones, so that all its coefficients are integers, and small integers stay exact.
"""

import math
from collections.abc import Callable, Sequence

from haloconv._backends.cpu.routines.numerics import Floats

_Transform = Callable[..., list[Floats]]


def _of_4_pixels(a: Floats, b: Floats, c: Floats, d: Floats) -> list[Floats]:
    return [a - c, b + c, c - b, b - d]


def _of_6_pixels(a: Floats, b: Floats, c: Floats, d: Floats, e: Floats, f: Floats) -> list[Floats]:
    even, odd, near_even, near_odd = c.multiply_add(-4, e), b.multiply_add(-4, d), e - c, d - b
    first, last = (a - c).multiply_add(4, near_even), near_odd.multiply_add(-4, f - d)
    return [first, even + odd, even - odd, *(near_odd.multiply_add(by, near_even) for by in (2, -2)), last]


def _to_4_taps(a: Floats, b: Floats, c: Floats) -> list[Floats]:
    ends = a + c
    return [a, (ends + b) * 0.5, (ends - b) * 0.5, c]


def _to_6_taps(a: Floats, b: Floats, c: Floats) -> list[Floats]:
    ends, far_ends = a + c, c.multiply_add(4, a)
    return [a * 6, (ends + b) * -4, (ends - b) * -4, *(b.multiply_add(by, far_ends) for by in (2, -2)), c * 24]


def _of_4_products(a: Floats, b: Floats, c: Floats, d: Floats) -> list[Floats]:
    return [a + (b + c), (b - c) - d]


def _of_6_products(a: Floats, b: Floats, c: Floats, d: Floats, e: Floats, f: Floats) -> list[Floats]:
    even, odd, far_even, far_odd = b + c, b - c, d + e, d - e
    return [
        a + even + far_even,
        far_odd.multiply_add(2, odd),
        far_even.multiply_add(4, even),
        far_odd.multiply_add(8, odd) + f,
    ]


def _both_ways(transform: _Transform, square: Sequence[Floats]) -> list[Floats]:
    """Down the columns and then along the rows. Both squares are in the order of rows."""
    side = math.isqrt(len(square))
    columns = [transform(*square[i::side]) for i in range(side)]
    return [value for row in zip(*columns, strict=True) for value in transform(*row)]


def of_pixels(side: int, square: Sequence[Floats]) -> list[Floats]:
    return _both_ways(_of_4_pixels if side == 2 else _of_6_pixels, square)


def of_taps(side: int, square: Sequence[Floats]) -> list[Floats]:
    return _both_ways(_to_4_taps if side == 2 else _to_6_taps, square)


def of_products(side: int, square: Sequence[Floats]) -> list[Floats]:
    """Float32's 1 / 576 is within 2**-27 of itself, so a multiple of 576 gives its exact quotient."""
    if side == 2:
        return _both_ways(_of_4_products, square)
    return [value * (1 / 24**2) for value in _both_ways(_of_6_products, square)]
