"""One revision of a rollout, with its versions loaded."""

from collections.abc import Mapping

from secateur_core.features.batch import Batch
from secateur_core.home.rollout import Rollout, bucket
from secateur_core.settings.serving import ServeSettings
from secateur_service.journaled import JournaledColumns
from secateur_service.loaded import Loaded, Ranker
from secateur_service.rows import RowReader


class Deployment:
    """Never changes, so a request that holds one is not touched by a reload."""

    def __init__(
        self, name: str, rollout: Rollout, versions: Mapping[str, Loaded], settings: ServeSettings
    ) -> None:
        self.name = name
        self.rollout = rollout
        self.versions = versions
        """Without any arm's version that failed to load."""
        self.incumbent = versions[rollout.incumbent]
        self._arms = rollout.bucket_versions()
        wanted = {name: each.schema.columns for name, each in versions.items() if isinstance(each, Ranker)}
        # A request has to suit every arm, so that it is not refused for some units only.
        columns = tuple(dict.fromkeys(column for each in wanted.values() for column in each))
        self.reader = RowReader(columns, settings.max_rows)
        self.journaled = JournaledColumns(columns, settings.journal_columns)
        position = {column: index for index, column in enumerate(columns)}
        self._positions = {
            version: [position[column] for column in each]
            for version, each in wanted.items()
            if each != columns
        }

    def assign(self, unit: str) -> str:
        return self._arms[bucket(self.rollout.salt, unit)]

    def batch_for(self, version: str, batch: Batch) -> Batch:
        """From the columns of all arms to those of one."""
        if (positions := self._positions.get(version)) is None:
            return batch
        shared = batch.shared and tuple([batch.shared[index] for index in positions])
        return Batch(batch.size, [batch.columns[index] for index in positions], shared, batch.sizes)

    def flush_tallies(self) -> None:
        for loaded in self.versions.values():
            if isinstance(loaded, Ranker):
                loaded.misses.flush()
