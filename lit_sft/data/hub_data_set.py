"""A data set on the Hugging Face hub or on ModelScope: its files, its subsets and its splits."""

import glob
import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

from datasets import load_dataset_builder
from datasets.load import dataset_module_factory
from huggingface_hub import get_cached_repo_tree, parse_hf_uri, snapshot_download

from lit_sft import hub, modelscope
from lit_sft.data.sources import HUB
from lit_sft.errors import UserError, first_line, require, suggest

_MODELSCOPE = f"{modelscope.PREFIX}datasets/"
# The first two can declare subsets and splits. The third is listed because every repository has it,
# and the hub's client warns if a download matches no file.
_METADATA_FILES = ["README.md", ".huggingface.yaml", ".gitattributes"]


def is_on_a_hub(path: str) -> bool:
    return path.startswith((HUB, modelscope.PREFIX))


class _HuggingFaceRepository:
    """Downloads every file from one commit, even if the branch gets new commits meanwhile."""

    def __init__(self, name: str, revision: str | None) -> None:
        self._name, self._revision = name, revision
        with hub.connection(name, "dataset", revision):
            self._commit = self._download(_METADATA_FILES, revision).name
            tree = get_cached_repo_tree(name, repo_type="dataset", revision=self._commit)
        self.names = [file.path for file in tree]

    def fetch(self, patterns: Iterable[str]) -> Path:
        with hub.connection(self._name, "dataset", self._revision):
            return self._download(list(patterns), self._commit)

    def _download(self, patterns: list[str], revision: str | None) -> Path:
        return Path(
            snapshot_download(
                self._name, repo_type="dataset", revision=revision, allow_patterns=patterns
            )
        )


class HubDataSet:
    """The constructor fetches the file list and the README, but no data."""

    def __init__(self, address: str, revision: str | None = None) -> None:
        prefix = HUB if address.startswith(HUB) else _MODELSCOPE
        try:
            uri = parse_hf_uri(HUB + address.removeprefix(prefix))
        except ValueError as error:
            raise UserError(
                f"{address} is not the address of a data set. Write {prefix}OWNER/NAME, optionally "
                "followed by @REVISION and /PATH."
            ) from error
        require(
            not (revision and uri.revision) or revision == uri.revision,
            f"{address} also has the revision {revision}. Remove one of the two.",
        )
        self.address, self.repository, self.path = address, uri.id, uri.path_in_repo
        revision = revision or uri.revision
        self._files = (
            _HuggingFaceRepository(uri.id, revision)
            if prefix == HUB
            else modelscope.repository(uri.id, "dataset", revision)
        )
        self.names = self._files.names
        self._snapshot = self._files.fetch(_METADATA_FILES)

    def fetch(self, names: list[str]) -> list[Path]:
        folder = self._files.fetch(map(glob.escape, names))
        return [folder / name for name in names]

    def splits(self, subset: str | None) -> dict[str, list[str]]:
        """The files of each split, as `datasets.load_dataset` would choose them.

        `datasets` needs only the README and the file names for this, so it gets a *skeleton*: a
        local copy in which the data files are empty. Given the name on the hub, it would need the
        network even with a full cache, and would contact hosts other than the mirror.
        """
        with TemporaryDirectory() as scratch:
            skeleton = Path(scratch).resolve() / "skeleton"
            self._write_skeleton(skeleton)
            try:
                self._check_subset(skeleton, subset)
                builder = load_dataset_builder(str(skeleton), subset, cache_dir=scratch)
            except UserError:
                raise
            except Exception as error:  # an invalid README can raise errors of many classes
                reason = first_line(error).replace(str(skeleton), self.repository).rstrip(".")
                raise UserError(
                    f"The datasets library cannot load {self.address}: {reason}. Name its files "
                    f"instead, as in {self.address}/PATH."
                ) from error
            return {
                str(split): [Path(file).relative_to(skeleton).as_posix() for file in files]
                for split, files in builder.config.data_files.items()
            }

    def _write_skeleton(self, folder: Path) -> None:
        for name in self.names:
            file = folder / name
            require(
                file.resolve().is_relative_to(folder),
                f"{self.address} lists the path {name!r}, which is outside the data set. Use "
                "another mirror.",
            )
            file.parent.mkdir(parents=True, exist_ok=True)
            if name in _METADATA_FILES:
                shutil.copy(self._snapshot / name, file)
            elif name != "dataset_infos.json":  # `datasets` would fail to parse an empty one
                file.touch()

    def _check_subset(self, skeleton: Path, subset: str | None) -> None:
        declared = dataset_module_factory(str(skeleton)).builder_configs_parameters
        names = [config.name for config in declared.builder_configs]
        if subset in names or (not subset and (len(names) == 1 or declared.default_config_name)):
            return
        problem = f"no subset {subset!r}, only" if subset else "several subsets:"
        example = json.dumps({"path": self.address, "subset": names[0]}, ensure_ascii=False)
        raise UserError(
            f"{self.address} has {problem} {', '.join(names[:20])}.{suggest(subset or '', names)} "
            f"Choose one, by giving the source as '{example}'."
        )
