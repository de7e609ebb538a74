"""Settings for the service and its journal."""

from secateur_core.settings.section import Section


class ServeSettings(Section):
    host: str = "127.0.0.1"
    port: int = 3000
