"""Importing this registers `torch.ops.fulmen`, which is all that an exported program needs."""

import fulmen._torch  # noqa: F401
