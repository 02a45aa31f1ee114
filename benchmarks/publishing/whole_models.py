"""The tables of examples/models.py."""

from publishing.markdown import microseconds, ratio, table
from publishing.results import NotMeasured, Results

_MODES = {"compiled": "Compiled", "eager": "Eager"}


def against(results: Results, peer: str, *routes: str) -> str:
    """The peer's time over each route's, for the jobs that have the peer and the first route."""
    rows = results.rows("models")
    us = {(row["title"], row["mode"], row["route"]): row["us"] for row in rows if row["agrees"]}

    def figures(title: str, mode: str) -> list[str]:
        theirs, *ours = (us.get((title, mode, route)) for route in (peer, *routes))
        if theirs is None:
            return [""] * (1 + len(routes))
        return [microseconds(theirs), *(ratio(theirs / it) if it else "" for it in ours)]

    titles = [title for title, *rest in us if rest == ["eager", peer]]
    titles = [title for title in titles if (title, "eager", routes[0]) in us]
    if not titles:
        raise NotMeasured(routes)
    names = [f"`{route}`" for route in routes]
    columns = [it for mode in _MODES.values() for it in (f"{mode}: {peer}, µs", *names)]
    lines = ([title, *(it for mode in _MODES for it in figures(title, mode))] for title in titles)
    return table(("Job", *columns), lines)
