"""`python -m armodels.train`"""

from armodels.cli.training import main

if __name__ == "__main__":
    main()
