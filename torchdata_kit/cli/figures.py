"""The ``show`` command's way of printing: to a picture file."""

from dataclasses import dataclass
from typing import Any

from torchdata_kit.errors import require_choice
from torchdata_kit.storage.location import Location
from torchdata_kit.storage.publishing import publish


@dataclass(frozen=True)
class SavedFigure:
    """Where a picture went."""

    output: str

    def __str__(self) -> str:
        return f"Saved {self.output}"


def save_figure(source: str | list[str], output: str, **options: Any) -> SavedFigure:
    """Draw a source, and publish the picture in the format that its name asks for."""
    location = Location.of(output, options.get("storage_options"))
    extension = location.name.rpartition(".")[2].lower()
    require_choice("The picture's extension", extension, ("png", "jpg", "jpeg", "svg", "pdf"))
    from torchdata_kit import show

    figure = show(source, **options)
    with publish(location) as file:
        figure.savefig(file, format=extension)
    return SavedFigure(str(location))
