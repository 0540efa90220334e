"""Between the contiguous and the channels-last layout: each sample is a matrix to transpose.

A program takes one tile. Memory is crossed twice.
"""

import triton
import triton.language as tl


@triton.jit
def layout_transpose(
    x: tl.tensor, y: tl.tensor, rows: tl.tensor, columns: tl.tensor, config: tl.constexpr
) -> None:
    # This changes neither size, and tells the compiler that they allow wide accesses.
    rows = rows // config.write_vector * config.write_vector
    columns = columns // config.read_vector * config.read_vector
    program = tl.program_id(0).to(config.Index)
    across, down = tl.cdiv(columns, config.tile_columns), tl.cdiv(rows, config.tile_rows)
    origin = program // across // down * rows * columns
    row = (program // across % down * config.tile_rows + tl.arange(0, config.tile_rows))[:, None]
    column = (program % across * config.tile_columns + tl.arange(0, config.tile_columns))[None, :]
    inside = (row < rows) & (column < columns)
    tile = tl.load(x + origin + row * columns + column, mask=inside, eviction_policy="evict_first")
    tl.store(y + origin + column * rows + row, tile, mask=inside)
