"""`python -m gemmladder.pictures` redraws the pictures that a checkout's lesson pages link."""

from gemmladder import catalog
from gemmladder.harness import console
from gemmladder.pictures import gallery


def main() -> None:
    from gemmladder.pictures import svg  # refuses, if matplotlib is missing

    for source in map(catalog.source, catalog.NAMES):
        page = source.path.with_name("README.md")
        links = page.read_text(encoding="utf-8") if page.exists() else ""
        for name, canvas in gallery.pictures(source).items():
            if f"]({name})" in links or page.with_name(name).exists():
                page.with_name(name).write_text(svg.render(canvas), encoding="utf-8")
                print(f"{source.name}/{name}")


if __name__ == "__main__":
    with console.errors_as_lines():
        main()
