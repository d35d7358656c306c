"""The operations of the labelling page, on a pool of images and a label file."""

from collections import Counter, defaultdict
from io import BytesIO
from typing import Annotated, Any

from PIL import Image
from pydantic import Field, NonNegativeInt, validate_call

from dsc.datasets.sources import read_source
from dsc.errors import InputError
from dsc.labelling.label_file import Change, LabelFile
from dsc.pipeline.active_learning import SKIPPED, create_learner
from dsc.pipeline.stages.pool import ImagePool
from dsc.storage.retries import UnreadableFileError

SCREEN_SIZE = 24
MAX_DECIDED_CARDS = 200  # on a screen of decided images


class LabellingSession:
    """The methods that the server exposes. They are thread-safe, and validate their arguments."""

    def __init__(self, pool: ImagePool, label_file: LabelFile, seed: int = 0) -> None:
        self._pool, self._label_file, self._seed = pool, label_file, seed
        self.is_coding = True
        self.warning = ""  # why coding has stopped early, if it has

    @validate_call
    def get_status(self, paths: list[str]) -> dict[str, Any]:
        """Return the class counts, the coding progress, and the decision for each of `paths`."""
        decisions = self._label_file.read_decisions()
        counts = Counter(decisions.values())
        return {
            "skippedCount": counts.pop(SKIPPED, 0),
            "classes": list(counts.items()),
            "decisions": [(path, decisions.get(path)) for path in paths],
            "imageCount": self._pool.listed_count,
            "readyCount": self._pool.count_ready_images(),
            "isCoding": self.is_coding,
            "warning": self.warning,
        }

    @validate_call
    def select_screen(
        self,
        postponed_rows: list[NonNegativeInt],
        similar_to: NonNegativeInt | None = None,
        more_of: str | None = None,
        decided_as: str | None = None,
    ) -> dict[str, Any]:
        """Return the cards of the next screen, grouped by their suggested class.

        Parameters
        ----------
        postponed_rows : rows to show only if no other image is undecided.
        similar_to : if given, show the undecided images that are most like this row.
        more_of : if given, show the undecided images that are most likely of this class.
        decided_as : if given, show the latest images with this decision.
        """
        pool, decisions = self._pool, self._label_file.read_decisions()
        if not pool.is_ready:
            return {"cards": []}
        if decided_as is not None:
            paths = [path for path, label in reversed(decisions.items()) if label == decided_as]
            rows = (pool.row_by_path.get(path, pool.listed_count) for path in paths)
            listed_rows = [row for row in rows if row < pool.listed_count][:MAX_DECIDED_CARDS]
            return {"cards": [self._describe_card(row, None, decided_as) for row in listed_rows]}
        learner, classes = create_learner(pool, decisions, self._seed)
        if similar_to is not None:
            if similar_to >= pool.listed_count:
                raise InputError(f"There is no image {similar_to}.")
            selected = learner.find_similar(similar_to, SCREEN_SIZE)
        elif more_of is not None:
            if more_of not in classes:
                raise InputError(f"No coded image has the label {more_of!r} yet.")
            selected = learner.find_class_members(classes.index(more_of), SCREEN_SIZE)
        else:
            selected = learner.select_rows(SCREEN_SIZE, postponed_rows) or learner.select_rows(
                SCREEN_SIZE
            )
        if (class_ids := learner.suggest_labels(selected)) is None:
            return {"cards": [self._describe_card(row, None, None) for row in selected]}
        rows_by_class = defaultdict(list)
        for row, class_id in zip(selected, class_ids, strict=True):
            rows_by_class[classes[class_id]].append(row)
        groups = sorted(rows_by_class.items(), key=lambda group: -len(group[1]))
        return {
            "cards": [self._describe_card(row, name, None) for name, rows in groups for row in rows]
        }

    @validate_call
    def save_changes(self, changes: list[Change], existing_classes: list[str]) -> dict[str, Any]:
        """Save `changes`, as `LabelFile.apply_changes` does. Each must be of a known image."""
        decisions = self._label_file.read_decisions()
        for path, _, _ in changes:
            if path not in decisions and path not in self._pool.row_by_path:
                raise InputError(f"{path!r} is not among the images.")
        self._label_file.apply_changes(changes, existing_classes)
        return {}

    @validate_call
    def rename_class(self, old_name: str, new_name: str) -> dict[str, Any]:
        """Rename a class, or merge it into `new_name`. Return the changes, for undoing them."""
        changes = self._label_file.rename_class(old_name, new_name)
        return {"changes": [change._asdict() for change in changes]}

    def estimate_accuracy(self) -> dict[str, Any]:
        """Return the learning curve, as pairs of a label count and an estimated accuracy."""
        learner, _ = create_learner(self._pool, self._label_file.read_decisions(), self._seed)
        return {"curve": learner.estimate_learning_curve()}

    @validate_call
    def encode_image(self, row: int, max_size: Annotated[int, Field(ge=1)]) -> tuple[bytes, str]:
        """Return a listed image, at most `max_size` pixels long, and its media type.

        An image that `max_size` does not limit is encoded losslessly.
        """
        if not 0 <= row < self._pool.listed_count:
            raise UnreadableFileError(f"there is no image {row}")
        content = read_source(self._pool.sources[row])
        pixels = content.decode_pixels(max_size, self._pool.display_normalization)
        image_format = "png" if max(pixels.shape[:2]) < max_size else "jpeg"
        Image.fromarray(pixels).save(
            buffer := BytesIO(), image_format, quality=90, compress_level=1
        )
        return buffer.getvalue(), f"image/{image_format}"

    def _describe_card(
        self, row: int, suggestion: str | None, decision: str | None
    ) -> dict[str, Any]:
        path = self._pool.paths[row]
        return {"row": row, "path": path, "suggestion": suggestion, "decision": decision}
