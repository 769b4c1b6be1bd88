"""Reads the data back out of a drawn matplotlib figure, in the shape of the SDK's `Chart` classes."""

from __future__ import annotations

import re
from typing import Any

from matplotlib import category, collections, container, dates, patches

Chart = dict[str, Any]

MAX_POINTS = 200_000


def describe(figure: Any) -> Chart | None:
    charts = [describe_axes(axes) for axes in figure.axes if axes.get_label() != "<colorbar>"]
    if len(charts) < 2:
        return charts[0] if charts else None
    return {
        "type": "superchart",
        "title": figure._suptitle and figure._suptitle.get_text(),
        "elements": charts,
    }


def describe_axes(axes: Any) -> Chart:
    chart: Chart = {"title": axes.get_title() or None}
    if wedges := [patch for patch in axes.patches if isinstance(patch, patches.Wedge)]:
        return chart | {"type": "pie", "elements": [slice_of(wedge) for wedge in wedges]}
    for name, axis in (("x", axes.xaxis), ("y", axes.yaxis)):
        label = axis.get_label_text()
        unit = re.search(r"\s\((.+?)\)|\[(.+?)\]", label)
        chart |= {f"{name}_label": label or None, f"{name}_unit": unit and (unit[1] or unit[2])}
    groups = [group for group in axes.containers if isinstance(group, container.BarContainer)]
    dots = [each for each in axes.collections if isinstance(each, collections.PathCollection)]
    # A chart has one type, and the series of any other would be missing from it.
    has_dots = any(len(each.get_offsets()) for each in dots)
    has_curves = any(is_curve(axes, line) for line in axes.lines)
    if sum([bool(groups), has_dots, has_curves]) > 1:
        return {"type": "unknown", "title": chart["title"], "elements": []}
    if groups:
        return chart | {"type": "bar", "elements": bars(axes, groups)}
    if found := boxes(axes):
        return chart | {"type": "box_and_whisker", "elements": found}
    # A line in other coordinates than the data's is a guide, such as axhline() draws.
    lines = [line for line in axes.lines if line.get_transform() == axes.transData and len(line.get_xydata())]
    if lines:
        kind = "scatter" if all(line.get_linestyle() == "None" for line in lines) else "line"
        return chart | points(axes, kind, [(line, line.get_xydata()) for line in lines])
    if dots:
        return chart | points(axes, "scatter", [(each, each.get_offsets()) for each in dots])
    return {"type": "unknown", "title": chart["title"], "elements": []}


def is_curve(axes: Any, line: Any) -> bool:
    """Whether a line is a series of its own. Guides, whiskers and error bars run along one axis."""
    if line.get_transform() != axes.transData or line.get_linestyle() == "None":
        return False
    data = line.get_xydata()
    return bool((abs(data[1:] - data[:-1]) > 0).all(axis=1).any())


def slice_of(wedge: Any) -> Chart:
    # matplotlib works the angles out in single precision.
    angle = round(float(abs(wedge.theta2 - wedge.theta1)), 4)
    return {"label": wedge.get_label(), "angle": angle, "radius": float(wedge.r)}


def name_of(artist: Any, index: int) -> str:
    label = str(artist.get_label() or "_")
    return f"Group {index}" if label.startswith("_") else label


def tick_labels(axis: Any) -> list[str]:
    return list(axis.get_major_formatter().format_ticks(axis.get_majorticklocs()))


def labels_at(axis: Any, positions: list[float]) -> list[str]:
    """The nearest tick's label where the ticks name things, and otherwise the position itself."""
    ticks = list(zip(axis.get_majorticklocs(), tick_labels(axis), strict=True))
    if ticks and type(axis.get_major_locator()).__name__ in ("FixedLocator", "StrCategoryLocator"):
        return [min((abs(tick - position), label) for tick, label in ticks)[1] for position in positions]
    return [each if isinstance(each, str) else f"{each:.12g}" for each in values_on(axis, positions)]


def bars(axes: Any, groups: list[Any]) -> list[Chart]:
    elements = []
    for index, group in enumerate(groups):
        if group.orientation == "horizontal":
            labels = labels_at(axes.yaxis, [bar.get_y() + bar.get_height() / 2 for bar in group])
            values = [bar.get_width() for bar in group]
        else:
            labels = labels_at(axes.xaxis, [bar.get_x() + bar.get_width() / 2 for bar in group])
            values = [bar.get_height() for bar in group]
        for label, value in zip(labels, values, strict=True):
            elements.append({"label": label, "group": name_of(group, index), "value": value})
    return elements


def boxes(axes: Any) -> list[Chart]:
    """A box plot leaves only lines. Each box has two whiskers, two caps and a median, then its outliers."""
    for along, axis in ((0, axes.xaxis), (1, axes.yaxis)):
        found: list[Chart] = []
        places: list[float] = []
        lines = [line.get_xydata() for line in axes.lines]
        for start in range(len(lines) - 4):
            five = lines[start : start + 5]
            if any(len(line) != 2 for line in five):
                continue
            low, high, low_cap, high_cap, median = (line[:, 1 - along].tolist() for line in five)
            place = five[0][0, along]
            is_upright = all((whisker[:, along] == place).all() for whisker in five[:2])
            if (
                is_upright
                and low_cap == [low[1]] * 2
                and high_cap == [high[1]] * 2
                and median[0] == median[1]
            ):
                marks = [line for line in axes.lines[start + 5 : start + 7] if line.get_linestyle() == "None"]
                beyond = marks[-1].get_xydata()[:, 1 - along].tolist() if marks else []
                places.append(place)
                found.append(
                    {
                        "min": low[1],
                        "first_quartile": low[0],
                        "median": median[0],
                        "third_quartile": high[0],
                        "max": high[1],
                        "outliers": [value for value in beyond if not low[1] <= value <= high[1]],
                    }
                )
        if found:
            return [box | {"label": label} for box, label in zip(found, labels_at(axis, places), strict=True)]
    return []


def scale_of(axis: Any) -> str:
    converter = axis.get_converter() if hasattr(axis, "get_converter") else axis.converter
    if isinstance(converter, category.StrCategoryConverter):
        return "categorical"
    # pandas plots regular dates as periods, whose numbers are not matplotlib's dates.
    kind = type(converter).__name__
    return "datetime" if "Date" in kind or kind == "PeriodConverter" else str(axis.get_scale())


def values_on(axis: Any, numbers: Any) -> list[Any]:
    if scale_of(axis) != "datetime":
        return [float(number) for number in numbers]

    def moment(number: float) -> str:
        if frequency := getattr(axis, "freq", None):
            import pandas

            return str(pandas.Period(ordinal=int(number), freq=frequency).to_timestamp().isoformat())
        return str(dates.num2date(number).replace(tzinfo=None).isoformat())

    return [moment(number) if number == number else None for number in numbers]


def points(axes: Any, kind: str, series: list[tuple[Any, Any]]) -> Chart:
    if sum(len(data) for _, data in series) > MAX_POINTS:
        raise ValueError(f"it has over {MAX_POINTS:,} points")
    chart: Chart = {"type": kind, "elements": []}
    for name, axis in (("x", axes.xaxis), ("y", axes.yaxis)):
        chart[f"{name}_scale"] = scale_of(axis)
        chart[f"{name}_ticks"] = values_on(axis, axis.get_majorticklocs())
        chart[f"{name}_tick_labels"] = tick_labels(axis)
    for index, (artist, data) in enumerate(series):
        # A masked point, as scatter() makes of a NaN, is not drawn.
        pairs = [pair for pair in data.tolist() if None not in pair]
        xs, ys = values_on(axes.xaxis, [x for x, _ in pairs]), values_on(axes.yaxis, [y for _, y in pairs])
        chart["elements"].append({"label": name_of(artist, index), "points": list(zip(xs, ys, strict=True))})
    return chart
