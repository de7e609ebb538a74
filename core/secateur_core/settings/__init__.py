"""Settings: options first, then `SECATEUR_*` variables, then `secateur.yaml`, then the defaults."""

from pathlib import Path
from typing import Annotated, Any, Self

import yaml
from pydantic import AfterValidator, Field, SecretStr, ValidationError, model_validator
from pydantic_settings import (
    BaseSettings,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
    SettingsError,
    YamlConfigSettingsSource,
)

from secateur_core.errors import InputError
from secateur_core.settings.compression import CompressSettings, TrainSettings
from secateur_core.settings.data import DataSettings
from secateur_core.settings.loop import LoopSettings
from secateur_core.settings.pruning import PruneSettings
from secateur_core.settings.serving import ServeSettings

SETTINGS_FILE = Path("secateur.yaml")
MODEL_NAME = r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$"


def _trimmed(token: SecretStr | None) -> SecretStr | None:
    """A token from a file ends in a newline, which no header can carry."""
    return SecretStr(text) if token and (text := token.get_secret_value().strip()) else None


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="SECATEUR_",
        env_nested_delimiter="__",
        env_ignore_empty=True,
        yaml_file=SETTINGS_FILE,
        yaml_file_encoding="utf-8-sig",
        extra="forbid",
        frozen=True,
    )

    home: str = ".secateur"
    name: Annotated[str, Field(pattern=MODEL_NAME)] = "default"
    token: Annotated[SecretStr | None, AfterValidator(_trimmed)] = None
    task: str | None = None
    """`module:function`. A manifest alone never makes Secateur import anything."""
    data: DataSettings = Field(default_factory=DataSettings)
    train: TrainSettings = Field(default_factory=TrainSettings)
    compress: CompressSettings = Field(default_factory=CompressSettings)
    prune: PruneSettings = Field(default_factory=PruneSettings)
    serve: ServeSettings = Field(default_factory=ServeSettings)
    loop: LoopSettings = Field(default_factory=LoopSettings)

    @model_validator(mode="after")
    def _refuse_two_recipes(self) -> Self:
        if self.compress.recipe == "compact" and self.prune.names_a_method:
            raise ValueError("a method, a criterion or a pattern asks for the recipe prune, not compact")
        return self

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return init_settings, env_settings, YamlConfigSettingsSource(settings_cls)


def load_settings(**options: Any) -> Settings:
    """Read the settings. A section's options come as a dict, and an option that is None was not given."""
    try:
        return Settings(**_given(options))
    except ValidationError as error:
        problems = (
            f"{'.'.join(map(str, problem['loc'])) or 'compress.recipe'}: "
            + ("no such setting" if problem["type"] == "extra_forbidden" else problem["msg"])
            for problem in error.errors()
        )
        raise InputError(f"Bad settings. {'; '.join(problems)}") from None
    except SettingsError as error:
        raise InputError(f"Bad settings. {error}") from None
    except (yaml.YAMLError, ValueError, TypeError) as error:
        raise InputError(f"{SETTINGS_FILE} is not a YAML mapping of settings: {error}") from None


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _given(value) if isinstance(value, dict) else value
        for key, value in options.items()
        if value is not None
    }
