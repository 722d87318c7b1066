"""How a halo kernel's blocks share out the tiles of a problem."""

import math
from typing import NamedTuple

from haloconv._backends.cuda.halo.layout import LEAST_BOX_PIXELS, Layout
from haloconv._backends.cuda.halo.tiling import FLAT, planes_of
from haloconv._core.problem import Problem, ceil_div, round_up

_MOST_HELPERS = 4  # of one tile, as its last block reads their accumulators one after another


def _blocks(layout: Layout, tiles: int) -> int:
    access, blocks = layout.access, min(tiles, layout.slots)
    while blocks < tiles and math.gcd(blocks, access.layer.out_channels // access.tiled_filters) > 1:
        blocks -= 1  # so that each takes long and short phases in turn
    return blocks


class Grid(NamedTuple):
    rows: int  # see `Planes.grid` for these three
    columns: int
    pixel_tiles: int
    tiles: int
    blocks: int
    spare_slots: int  # of a flat piece, which the image is too narrow to need; below 0 if it is too wide
    shared_tiles: int = 0  # stream-K deals out by chunks the tiles of a last, partial wave
    share: int = 1  # a block's chunks of those
    spare_columns: int = 0  # of a piece

    @staticmethod
    def of(layout: Layout, problem: Problem) -> "Grid":
        access, config, planes = layout.access, layout.config, planes_of(problem, layout.access.outer_axes)
        rows, columns, pixel_tiles = planes.grid(config.shape, access.flat_multiple)
        tiles = access.layer.groups * layout.channel_tiles * pixel_tiles
        spare = config.flat_reach - access.flat_reach(planes) if config.shape.piece_rows == FLAT else 0
        return Grid(rows, columns, pixel_tiles, tiles, _blocks(layout, tiles), spare)

    def narrowed(self, layout: Layout, problem: Problem) -> "Grid | None":
        """With the narrowest pieces that take no more waves. None where those are the whole ones."""
        shape, slots = layout.config.shape, max(self.blocks, layout.slots * (self.blocks == self.tiles))
        planes, per_pixel_tile = planes_of(problem, layout.access.outer_axes), self.tiles // self.pixel_tiles
        most_pieces = round_up(self.tiles, slots) // per_pixel_tile * shape.pieces
        if shape.piece_rows == FLAT:
            columns, positions = self.columns, planes.flat_positions(self.columns)
            width = max(round_up(ceil_div(positions, most_pieces), 16), shape.columns - layout.most_spare_pixels)
            pieces = ceil_div(positions, width)
        else:
            width = ceil_div(planes.width, most_pieces // (planes.images * self.rows))
            width = max(width, ceil_div(LEAST_BOX_PIXELS, shape.rows))
            pieces = planes.images * self.rows * (columns := ceil_div(planes.width, width))
        if width >= shape.columns:
            return None
        tiles = (pixel_tiles := ceil_div(pieces, shape.pieces)) * per_pixel_tile
        blocks = _blocks(layout, tiles)
        return Grid(
            self.rows, columns, pixel_tiles, tiles, blocks, self.spare_slots, spare_columns=shape.columns - width
        )

    def with_stream_k(self, layout: Layout) -> "Grid | None":
        """None where it cannot help."""
        slots, chunks = layout.slots, layout.chunks
        shared_tiles = self.tiles % slots
        share = max(ceil_div(shared_tiles * chunks, slots), ceil_div(chunks, _MOST_HELPERS))
        if not shared_tiles or share >= chunks or self.tiles > 8 * slots:
            return None
        blocks = max(min(self.tiles - shared_tiles, slots), ceil_div(shared_tiles * chunks, share))
        return Grid(*self[:4], blocks, self.spare_slots, shared_tiles, share)
