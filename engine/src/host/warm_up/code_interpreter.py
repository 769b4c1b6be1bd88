"""Imports the data libraries, with the parts they load on first use, and leaves no name behind."""


def _warm_up_libraries() -> None:
    import gc
    import importlib
    import io

    import matplotlib.pyplot
    import numpy.random  # noqa: F401
    import pandas

    # The interpreter's own module: this loads the fonts, encoders and table writers behind a rich result.
    results = importlib.import_module("_forkling.results")
    table = pandas.read_csv(io.StringIO("name,value\na,1.5\nb,2\n"))
    repr(table.describe())
    axes = table.plot(x="name", title="value")
    for value in (table, axes.figure):
        results.encode(results.own_formats(value), is_main=False)
    matplotlib.pyplot.close("all")
    del axes, value
    # Otherwise every sandbox would inherit the figure's garbage, and copy pages to collect it.
    gc.collect()


_warm_up_libraries()
del _warm_up_libraries
