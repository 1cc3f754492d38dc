"""Files from the Hugging Face Hub."""

import contextlib
import logging
import os
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from model_executor.checkpoint.base import CheckpointError, TensorHeader

if TYPE_CHECKING:
    from huggingface_hub import HfApi

logger = logging.getLogger(__name__)

INDEX = "model.safetensors.index.json"


class Snapshot:
    """One commit of a repository, in the cache that every Hub client shares.

    What that cache can answer costs no request, nor the import of the client.
    """

    def __init__(
        self,
        name: str,
        revision: str,
        cache_dir: str | os.PathLike[str] | None,
        token: str | None,
        small_files: Sequence[str],
    ) -> None:
        """`small_files` are patterns of those that are fetched at once."""
        from huggingface_hub.constants import HF_HUB_CACHE

        self._name, self._revision, self._token, self._small_files = name, revision, token, small_files
        self._cache = Path(cache_dir or HF_HUB_CACHE).expanduser().absolute()
        self._repository = self._cache / f"models--{name.replace('/', '--')}"

    @cached_property
    def folder(self) -> Path:
        """Stays at the commit that is already downloaded, wherever the branch has moved since."""
        return self.downloaded_folder() or self._download_small_files(self._revision)

    def downloaded_folder(self) -> Path | None:
        commit = self._revision
        with contextlib.suppress(OSError, ValueError):  # It is a commit already, or was never downloaded.
            commit = (self._repository / "refs" / self._revision).read_text().strip() or commit
        folder = self._repository / "snapshots" / commit
        return folder if os.path.isdir(folder) else None

    def has(self, filename: str) -> bool:
        mark = self._repository / ".no_exist" / self.folder.name / filename
        if mark.is_file():
            return False
        if self.listing is None:
            # Whoever filled the cache left no listing. Transformers, too, makes do with what is there.
            # Weights must exist, so they are asked for, and the error says why they cannot be had.
            return filename.endswith(".safetensors") and not any(
                any(self.folder.glob(other)) for other in (INDEX, "pytorch_model*.bin")
            )
        found = any(filename in (listed, os.path.dirname(listed)) for listed in self.listing)
        if not found and "/" not in filename:
            with contextlib.suppress(OSError):  # the cache may be read-only
                mark.parent.mkdir(parents=True, exist_ok=True)
                mark.touch()
        return found

    def complete(self, *patterns: str) -> None:
        for filename in self.listing or ():
            if any(fnmatchcase(filename, p) for p in patterns) and not (self.folder / filename).is_file():
                self.download(filename)

    def download(self, filename: str) -> None:
        with self._fetching(filename) as hub:
            hub.hf_hub_download(self._name, filename, revision=self.folder.name, cache_dir=self._cache)

    def headers_in(self, filename: str) -> dict[str, TensorHeader]:
        with self._fetching(f"the header of {filename}") as hub:
            found = hub.parse_safetensors_file_metadata(self._name, filename, revision=self.folder.name)
        return {name: TensorHeader(tuple(info.shape), info.dtype) for name, info in found.tensors.items()}

    def size_of(self, filename: str) -> int:
        from huggingface_hub import hf_hub_url

        with self._fetching(f"the size of {filename}") as hub:
            url = hf_hub_url(self._name, filename, revision=self.folder.name)
            return hub.get_hf_file_metadata(url=url).size or 0

    def read(self, filename: str, offset: int, count: int) -> bytes:
        """Fetches no more of the file."""
        from huggingface_hub import get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers

        url = hf_hub_url(self._name, filename, revision=self.folder.name)
        headers = build_hf_headers(token=self._token) | {"Range": f"bytes={offset}-{offset + count - 1}"}
        with (
            self._fetching(f"the header of {filename}"),
            get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=60) as response,
        ):
            if response.status_code != 206:
                raise ValueError(f"a request for a part of it got the status {response.status_code}")
            return response.read()

    @cached_property
    def listing(self) -> set[str] | None:
        """The commit's files; None if neither the cache nor the Hub tells."""
        from huggingface_hub import errors, get_cached_repo_tree

        commit = self.folder.name
        with contextlib.suppress(errors.CachedRepoTreeNotFoundError):
            tree = get_cached_repo_tree(self._name, revision=commit, cache_dir=self._cache)
            return {file.path for file in tree}
        try:
            # One try, where a download would go on trying for half a minute.
            with self._fetching("the list of files") as hub:
                files = hub.model_info(self._name, revision=commit, timeout=10).siblings
        except CheckpointError as error:
            logger.warning("Using only the files that are already downloaded: %s", error)
            return None
        with contextlib.suppress(
            CheckpointError
        ):  # A file that is needed is asked for again, and fails then.
            self._download_small_files(commit)
        return {file.rfilename for file in files or ()}

    def _download_small_files(self, revision: str) -> Path:
        """Also stores the commit's listing, which tells offline what is absent from what is not fetched."""
        from tqdm.auto import tqdm

        class NoBar(tqdm):
            def __init__(self, *args: Any, **options: Any) -> None:
                options["disable"] = True
                super().__init__(*args, **options)

        with self._fetching("the files") as hub:
            folder = hub.snapshot_download(
                self._name,
                revision=revision,
                cache_dir=self._cache,
                allow_patterns=list(self._small_files),
                tqdm_class=NoBar,
            )
        return Path(folder)

    @contextlib.contextmanager
    def _fetching(self, what: str) -> Iterator["HfApi"]:
        from huggingface_hub import HfApi

        try:
            yield HfApi(token=self._token)
        except Exception as error:  # The client lets the errors of its HTTP and Xet libraries through.
            reason = " ".join(str(error).split())  # The Hub's advice comes after the first line.
            raise CheckpointError(
                f"cannot get {what} of {self._name!r}, which is not a folder, from the Hub: {reason}"
            ) from error
