"""Settings, from `firstlight.toml` and `FIRSTLIGHT_SECTION__KEY`. The environment wins."""

import json
import os
import re
import tomllib
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict, SettingsError

from firstlight.errors import InputError
from firstlight.settings.checks import CheckSettings
from firstlight.settings.console import ConsoleSettings
from firstlight.settings.gate import GateSettings
from firstlight.settings.models import RankerSettings, RealtimeSettings, TwoTowerSettings
from firstlight.settings.page import ContentSettings, PageSettings, SgdSettings, SoftmaxSettings, WalsSettings
from firstlight.settings.platform import PlatformSettings
from firstlight.settings.slot import EventSettings, FeatureSettings, FunnelSettings, RegistrySettings, ServingSettings

PREFIX = "FIRSTLIGHT_"


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix=PREFIX, env_nested_delimiter="__", extra="forbid", frozen=True, use_attribute_docstrings=True
    )

    instance: str = Field("firstlight", pattern=r"^[a-z][a-z0-9_]{0,39}$")
    """The prefix of model names, DAG IDs and store keys, so that two feeds can coexist."""
    seed: int = Field(0, ge=0)
    """Seeds training and the gate's replay."""
    events: EventSettings = EventSettings()
    features: FeatureSettings = FeatureSettings()
    checks: CheckSettings = CheckSettings()
    funnel: FunnelSettings = FunnelSettings()
    two_tower: TwoTowerSettings = TwoTowerSettings()
    realtime: RealtimeSettings = RealtimeSettings()
    ranker: RankerSettings = RankerSettings()
    page: PageSettings = PageSettings()
    content: ContentSettings = ContentSettings()
    wals: WalsSettings = WalsSettings()
    sgd_mf: SgdSettings = SgdSettings()
    softmax: SoftmaxSettings = SoftmaxSettings()
    gate: GateSettings = GateSettings()
    registry: RegistrySettings = RegistrySettings()
    serving: ServingSettings = ServingSettings()
    console: ConsoleSettings = ConsoleSettings()
    platform: PlatformSettings = PlatformSettings()

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return env_settings, init_settings


def load_settings(file: Path) -> Settings:
    # pydantic-settings refuses an unknown key in a known section, but passes over an unknown section.
    for name in os.environ:
        section, nested, _ = name.removeprefix(PREFIX).partition("__")
        if name.startswith(PREFIX) and nested and section.lower() not in Settings.model_fields:
            raise InputError(f"{name}: there is no section '{section.lower()}' in the settings.")
    try:
        return Settings(**tomllib.loads(file.read_text("utf-8-sig") if file.exists() else ""))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{file} is not valid TOML: {error}.") from error
    except SettingsError as error:
        raise InputError(f"A {PREFIX} variable is not valid: {error}. Write lists as JSON.") from error
    except ValidationError as error:
        raise InputError(f"Bad settings, in {file} or a {PREFIX} variable:\n{explain(error)}") from error


def explain(error: ValidationError) -> str:
    """One line for each bad key."""
    lines = []
    for fault in error.errors():
        key = ".".join(map(str, fault["loc"][:2]))
        value = "" if isinstance(fault["input"], dict) else f" = {fault['input']!r}"
        lines.append(f"  {key}{value}: {'no such setting' if fault['type'] == 'extra_forbidden' else fault['msg']}")
    return "\n".join(lines)


def describe(section: BaseModel, prefix: str = "") -> list[dict[str, Any]]:
    """Every key with its value and meaning."""
    rows = []
    for name, field in type(section).model_fields.items():
        if isinstance(value := getattr(section, name), BaseModel):
            rows += describe(value, f"{prefix}{name}.")
        else:
            # A notifier's arguments may hold a token, so only its name is shown.
            text = masked(json.dumps(list(value) if name == "notifiers" else section.model_dump(mode="json")[name]))
            rows.append({"key": prefix + name, "value": text, "meaning": field.description})
    return rows


def masked(address: str) -> str:
    """An address without its user and password."""
    return re.sub(r"//[^/]*@", "//***@", address)
