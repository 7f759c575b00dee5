"""Write the pages of docs/reference from the code. `make reference` runs this file."""

from pathlib import Path

from reference_pages import commands, python, routes, settings
from reference_pages.page import Page

FOLDER = Path(__file__).parents[1] / "docs/reference"


def pages() -> dict[Path, Page]:
    return {
        FOLDER / "commands.md": commands.build(),
        FOLDER / "settings.md": settings.build(),
        FOLDER / "python.md": python.build(),
        FOLDER / "routes.md": routes.build(),
    }


if __name__ == "__main__":
    for path, page in pages().items():
        path.write_text(page.text(), encoding="utf-8")
        for name in page.undescribed:
            print(f"{path.name}: {name} has no description.")
