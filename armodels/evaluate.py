"""`python -m armodels.evaluate`"""

from armodels.__main__ import run

if __name__ == "__main__":
    run("evaluate")
