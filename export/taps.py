"""The names by which heads and the partial pass address a backbone's tensors.

N is the batch size, and D the width of the tensor's layer. Every backbone has `POOLED_TAP`.
"""

POOLED_TAP = "tap/pooled"  # (N, D)
LATE_TAP = "tap/late"  # (N, rows, columns, D): the layers that localize best
DETAIL_TAP = "tap/detail"  # (N, rows, columns, D): the layers that show small defects best
FINAL_TAP = "tap/final"  # (N, rows, columns, D): the layer with the most context at that grid
MIDDLE_TAP = "tap/middle"  # (N, rows, columns, D): mid-depth layers

# Transformers only. The partial pass substitutes these three.
PATCH_PIXELS = "embedding/patch_pixels"  # (N × patch_count, pixel_count × 3)
PATCH_POSITIONS = "embedding/patch_positions"  # a constant, (N × patch_count, D)
LATE_GRID_SHAPE = "embedding/late_grid_shape"  # a constant: the shape of `LATE_TAP`

# Suffixes of a transformer block's taps.
TOKENS = "tokens"  # (N, 1 + patch_count, D), with the class token first
KEYS, VALUES = "keys", "values"  # (N, head_count, 1 + patch_count, head_width)


def get_block_tap(block_number: int, suffix: str) -> str:
    """Return the name of a transformer block's tap. `block_number` starts at 1."""
    return f"tap/block{block_number}/{suffix}"


def is_key_or_value(name: str) -> bool:
    """Return whether `name` is the tap of a block's attention keys or values."""
    return name.startswith("tap/block") and name.endswith((KEYS, VALUES))
