"""`python -m armodels.dashboard`"""

from armodels.__main__ import run

if __name__ == "__main__":
    run("dashboard")
