"""The shapes that the op is measured on: B, m, k and t."""

Shape = tuple[int, int, int, int]

FIVE_SHAPES: dict[str, Shape] = {
    "frappe": (128, 10, 256, 256),
    "frappe-4k": (4096, 10, 256, 256),
    "movielens": (4096, 3, 256, 8),
    "avazu": (4096, 22, 16, 16),
    "criteo": (4096, 39, 16, 32),
}
AWKWARD_SHAPES: dict[str, Shape] = {
    "one-row": (1, 10, 64, 64),
    "few-rows": (32, 22, 16, 16),
    "odd-narrow": (1000, 26, 10, 10),
    "odd-wide": (333, 7, 100, 130),
    "square": (1024, 15, 64, 64),
    "thin-attention": (2048, 13, 40, 8),
    "many-fields": (128, 100, 8, 24),
}
DEFAULT_SHAPE: Shape = (1024, 10, 32, 32)  # what `iofm train` chooses for Frappe
SHAPES = FIVE_SHAPES | AWKWARD_SHAPES | {"default": DEFAULT_SHAPE, "toy": (5, 3, 6, 4)}
