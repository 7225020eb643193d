"""``python -m avalanche_isolation``."""

from avalanche_isolation.cli import main

if __name__ == "__main__":
    main()
