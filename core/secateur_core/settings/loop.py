"""Settings for the controller, rollouts and the re-prune job."""

from secateur_core.settings.section import Section


class LoopSettings(Section):
    control_port: int = 3001
