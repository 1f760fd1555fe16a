"""`python -m armodels.dashboard`"""

from armodels.cli.dashboards import main

if __name__ == "__main__":
    main()
