"""``python -m torchdata_kit``."""

from torchdata_kit.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
