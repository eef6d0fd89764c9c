"""Renders a run's report, or one program's analysis, as self-contained HTML without scripts."""

import functools
import shlex

import jinja2

from pocketpod._native import format_bytes
from pocketpod.analysis import text
from pocketpod.report import charts, figures, lanes, real_time, times
from pocketpod.report.document import Document


def run(report: Document) -> str:
    return render("run.html", report=report)


def program(data: Document) -> str:
    """Returns one program's analysis as HTML for a notebook."""
    return render("program.html", program=data)


def render(template: str, **variables: object) -> str:
    return text.printable(_templates().get_template(template).render(variables))


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("pocketpod.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals.update(charts=charts, figures=figures, lanes=lanes, text=text, times=times)
    templates.filters.update(
        bytes=format_bytes,
        command=shlex.join,
        flops=text.format_flops,
        grouped="{:,}".format,
        real_time=real_time.describe,
        relative=text.relative,
        seconds=text.format_seconds,
        share=text.format_share,
    )
    return templates
