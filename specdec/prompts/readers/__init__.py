"""From files to rows: finding them, and reading each format."""
