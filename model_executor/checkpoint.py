"""The files of a model, from a folder or the Hugging Face Hub."""

import json
import logging
import os
from pathlib import Path
from typing import Any

logger = logging.getLogger(__name__)


class CheckpointError(ValueError):
    """A model's files are missing, damaged, or describe something that the engine cannot run."""


class Checkpoint:
    def __init__(
        self,
        name: str,
        revision: str | None = None,
        download_dir: str | os.PathLike[str] | None = None,
        token: str | None = None,
    ) -> None:
        self.name = name
        self._hub_options: dict[str, Any] = {"revision": revision, "cache_dir": download_dir}
        self._token = token
        path = Path(name).expanduser()
        self._folder = path if path.is_dir() else None
        if self._folder is None and (path.exists() or path.is_absolute() or name.startswith(".")):
            raise CheckpointError(f"{name!r} is not a folder; give a model's folder or its name on the Hub")

    def file(self, filename: str) -> Path | None:
        """The file on this machine, downloaded if need be; None if the model has no such file."""
        if self._folder is not None:
            path = self._folder / filename
            return path if path.is_file() else None
        return self._hub_file(filename)

    def read_json(self, filename: str) -> dict[str, Any] | None:
        path = self.file(filename)
        if path is None:
            return None
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise CheckpointError(f"cannot read {path} as JSON: {error}") from error
        if not isinstance(content, dict):
            raise CheckpointError(f"{path} must hold a JSON object")
        return content

    def _hub_file(self, filename: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

        try:
            # What is already downloaded, or known not to exist, costs no request.
            known = try_to_load_from_cache(self.name, filename, **self._hub_options)
            if known is not None:
                return Path(known) if isinstance(known, str) else None
            # From the commit of config.json, so that files of two commits never mix.
            commit = self._downloaded_commit()
            if commit and not self._hub_answers(filename, commit):
                logger.warning("The Hub is unreachable, so %r is taken to have no %s.", self.name, filename)
                return None
            options = {**self._hub_options, "revision": commit or self._hub_options["revision"]}
            return Path(hf_hub_download(self.name, filename, token=self._token, **options))
        except errors.RemoteEntryNotFoundError:
            return None
        except (errors.HFValidationError, errors.HfHubHTTPError, OSError) as error:
            reason = str(error).strip().splitlines()[0]
            raise CheckpointError(
                f"cannot get {filename} of {self.name!r}, which is not a folder, from the Hub: {reason}"
            ) from error

    def _downloaded_commit(self) -> str | None:
        from huggingface_hub import try_to_load_from_cache

        config = try_to_load_from_cache(self.name, "config.json", **self._hub_options)
        return Path(config).parent.name if isinstance(config, str) else None

    def _hub_answers(self, filename: str, commit: str) -> bool:
        """One try, where a download would go on trying for half a minute."""
        from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

        try:
            get_hf_file_metadata(
                hf_hub_url(self.name, filename, revision=commit), token=self._token, timeout=10
            )
        except errors.HfHubHTTPError:
            return True
        except Exception:  # the HTTP library, and so its errors, differ between the Hub client's versions
            return False
        return True
