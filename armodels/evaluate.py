"""`python -m armodels.evaluate`"""

from armodels.cli.evaluating import main

if __name__ == "__main__":
    main()
