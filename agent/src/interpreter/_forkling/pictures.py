"""Makes matplotlib and Pillow show their pictures as results, in a notebook's cells only."""

from __future__ import annotations

import functools
import io
import os
import sys
from collections.abc import Callable
from typing import Any

from . import results
from .channel import channel
from .imports import after_import


def watch_libraries() -> None:
    after_import("matplotlib.pyplot", adapt_pyplot)
    after_import("PIL.Image", adapt_pillow)


def replace_show(owner: Any, show: Callable[..., None]) -> None:
    original = owner.show

    @functools.wraps(original)
    def either(*args: Any, **kwargs: Any) -> Any:
        return (show if channel.in_notebook else original)(*args, **kwargs)

    owner.show = either


def adapt_pyplot(pyplot: Any) -> None:
    def show_one(figure: Any, *_: object, **__: object) -> None:
        results.display(figure)
        pyplot.close(figure)

    replace_show(pyplot, show_figures)
    replace_show(pyplot.Figure, show_one)


def show_figures(*_: object, **__: object) -> None:
    """Shows and closes the open figures, so that the next plot starts a new one."""
    helpers = sys.modules.get("matplotlib._pylab_helpers")
    if not helpers or not (managers := helpers.Gcf.get_all_fig_managers()):
        return
    try:
        for manager in sorted(managers, key=lambda manager: manager.num):
            figure = manager.canvas.figure
            # The first child is the background.
            if len(figure.get_children()) > 1:
                results.display(figure)
    finally:
        helpers.Gcf.destroy_all()


def adapt_pillow(module: Any) -> None:
    save = module.Image.save

    def show(image: Any, *_: object, **__: object) -> None:
        picture = io.BytesIO()
        try:
            save(image, picture, "PNG")
        except OSError:
            # PNG lacks some modes, such as CMYK.
            save(image.convert("RGB"), picture, "PNG")
        results.publish({"text/plain": repr(image), "image/png": picture.getvalue()})

    @functools.wraps(save)
    def save_and_show(image: Any, fp: Any, *args: Any, **kwargs: Any) -> None:
        save(image, fp, *args, **kwargs)
        # matplotlib saves through Pillow, and its figures are shown anyway.
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if channel.in_notebook and isinstance(fp, str | os.PathLike) and not caller.startswith("matplotlib."):
            show(image)

    replace_show(module.Image, show)
    module.Image.save = save_and_show
