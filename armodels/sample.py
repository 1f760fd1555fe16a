"""`python -m armodels.sample`"""

from armodels.cli.sampling import main

if __name__ == "__main__":
    main()
