"""The mantle's forward model, for those who want the flow itself. See docs/mantle.md."""

from pdeinfer.models.mantle.model import MantleModel

__all__ = ["MantleModel"]
