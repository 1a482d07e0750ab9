"""`python -m tlstore`."""

from tlstore.cli import main

if __name__ == "__main__":
    main()
