"""Settings for pruning any PyTorch model."""

from secateur_core.settings.section import Section


class PruneSettings(Section):
    protect: tuple[str, ...] = ()
