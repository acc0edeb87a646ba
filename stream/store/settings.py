"""Typed settings of the store."""

import re
from pathlib import Path
from typing import Self

from pydantic import Field, field_validator

from onnstream.model.settings import Settings

S3_SCHEME = "s3://"
MAIN = "main"
MODEL_NAME = re.compile(r"[a-z0-9][a-z0-9_.-]{0,63}")  # it is part of paths and labels, also where case is ignored


def url_of_model(url: str, name: str) -> str:
    return url if name == MAIN else f"{url.rstrip('/')}/models/{name}"


class StoreSettings(Settings):
    url: str = Field("snapshots", min_length=1, description="A folder, or `s3://bucket/prefix`.")
    every_seconds: float = Field(
        10.0, gt=0, description="How often the learner writes its status, and a snapshot for the servers."
    )
    checkpoint_seconds: float = Field(300.0, gt=0, description="How often it writes one that it can resume from too.")
    keep_days: int = Field(1, ge=1, description="How many days back the oldest kept checkpoint reaches, at least.")

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str) -> str:
        if url.startswith(S3_SCHEME):
            bucket = url.removeprefix(S3_SCHEME).partition("/")[0]
            if not bucket or "@" in url:
                raise ValueError("write it as s3://bucket/prefix, and give credentials in the AWS_ variables")
        elif "://" in url:
            raise ValueError("must be a folder or s3://bucket/prefix")
        return url

    def relative_to(self, folder: Path) -> Self:
        """These settings as read from a configuration file in `folder`."""
        if self.url.startswith(S3_SCHEME):
            return self
        return self.model_copy(update={"url": str(folder / Path(self.url).expanduser())})
