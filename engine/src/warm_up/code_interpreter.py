"""Imports the data libraries, with the parts they load on first use, and leaves no name behind."""


def _warm_up_libraries() -> None:
    import io

    import matplotlib.pyplot  # noqa: F401
    import numpy.random  # noqa: F401
    import pandas

    repr(pandas.read_csv(io.StringIO("name,value\na,1.5\n")).describe())


_warm_up_libraries()
del _warm_up_libraries
