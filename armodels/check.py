"""`python -m armodels.check`"""

from armodels.cli.checking import main

if __name__ == "__main__":
    main()
