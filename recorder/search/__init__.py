"""Finding text in sessions. `text` says what fits, and `index` only spares it most of the reading."""
