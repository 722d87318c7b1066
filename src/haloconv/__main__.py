"""`python -m haloconv` is the `haloconv` command."""

from haloconv._cli import main

if __name__ == "__main__":
    main()
