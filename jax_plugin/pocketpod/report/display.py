"""What `pocketpod.analyze` returns."""

from pocketpod.analysis.summary import Summary
from pocketpod.report import terminal


class Analysis(Summary):
    """One call of a program, on one of its devices. It shows as text, or as a notebook's page."""

    def __repr__(self) -> str:
        return terminal.program(self.to_dict())

    def _repr_html_(self) -> str:
        from pocketpod.report import page  # Jinja2 takes long to import.

        return page.program(self.to_dict())
