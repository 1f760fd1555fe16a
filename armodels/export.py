"""`python -m armodels.export`"""

from armodels.cli.exporting import main

if __name__ == "__main__":
    main()
