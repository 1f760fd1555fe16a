"""`python -m armodels.sample`"""

from armodels.__main__ import run

if __name__ == "__main__":
    run("sample")
