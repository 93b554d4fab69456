"""Extending a dataset with a teacher's labels for its unlabelled frames and for footage."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from tqdm import tqdm

from agriseg_tf.capture.footage import Footage
from agriseg_tf.classes import VOID, ClassSet
from agriseg_tf.data import Dataset, Frame
from agriseg_tf.data.splits import sample_evenly, split_held_out
from agriseg_tf.errors import DataError, UsageError
from agriseg_tf.io.paths import PathLike
from agriseg_tf.mapping import MappingLike, get_mapped_name, join, read_mapping, transfer_roles
from agriseg_tf.models import SegmentationModel
from agriseg_tf.pipeline.cache import FOOTAGE_DIRECTORY, get_writable_cache_directory
from agriseg_tf.teaching.copy_paste import ObjectDrawer, create_pasted_frames, find_scarce_classes
from agriseg_tf.teaching.label_propagation import filled_in
from agriseg_tf.teaching.teacher_scorer import TeacherScorer

#: The split of held-out frames with the teacher's labels as masks. It exists only if the dataset has no "val".
AGREEMENT = "agreement"
#: The default limit on teacher-labelled frames. With more, the teacher would take longer than its student.
MAX_TEACHER_FRAMES = 500
NO_LIVING_CLASS_WARNING = (
    "No class has the role 'living', so nothing treats people or animals specially: no synthetic ones are added in "
    "teaching, and temporal smoothing does not protect them. Declare it in the 'role' column of classes.csv."
)

_MAX_AGREEMENT_FRAMES = 48

#: Has the signature of `find_scarce_classes`.
type DrawerSelector = Callable[[Sequence[Frame], ClassSet, TeacherScorer], Mapping[int, ObjectDrawer]]


def taught(
    data: Dataset,
    teacher: SegmentationModel,
    footage: PathLike | Iterable[PathLike] = (),
    *,
    mapping: MappingLike | None = None,
    topic: str | None = None,
    corrected: bool | None = None,
    bit_depth: int | None = None,
    teacher_frames: int = MAX_TEACHER_FRAMES,
    fill_void: bool = False,
) -> Dataset:
    """Add frames that a teacher labels to the "train" split. Pass the result to any grid model's `batches`.

    Every training frame also gets the teacher's scores as soft labels, and sparse masks are filled in from them. If
    few frames contain a "living" class, copies with synthetic people or animals are added.

    Args:
        data: The dataset. If its classes declare no role, they take the roles of the teacher's matching classes.
        teacher: The model that labels the frames.
        footage: Videos, bags and directories of images.
        mapping: The dataset's name for each class of the teacher that it names differently.
        topic, corrected, bit_depth: As for `predict_files`.
        teacher_frames: The maximum number of frames without a mask to use, from `data` and `footage` together.
        fill_void: As for `filled_in`.

    Returns:
        The extended dataset, with "val" and "test" unchanged. Its `notes` are the warnings of this call.

    Raises:
        DataError: If no class matches, the dataset lacks a band of the teacher, there is no training frame, or
            some footage is unreadable.
        UsageError: If `teacher_frames` is not positive, or a dataset with bands is given `footage`.
    """
    data = data.map_training_frames(Frame.mark_void_as_unlabelled) if fill_void else data
    plan = plan_teaching(
        data,
        teacher,
        footage,
        mapping=mapping,
        topic=topic,
        corrected=corrected,
        bit_depth=bit_depth,
        teacher_frames=teacher_frames,
    )
    return run_teaching(plan)


def derive_student_classes(classes: ClassSet, mapping: MappingLike | None = None) -> ClassSet:
    """Return a teacher's `classes` with their roles, renamed, merged or dropped by `mapping`."""
    if not (groups := read_mapping(mapping)):
        return classes
    names = dict.fromkeys(get_mapped_name(name, groups) for name in classes.names)
    return transfer_roles(classes, ClassSet.from_names([name for name in names if name != "void"]), groups)


@dataclass(frozen=True)
class TeachingPlan:
    """The validated inputs of `taught`, before the teacher has run.

    Attributes:
        data: The dataset, with the teacher's camera and roles. Its `notes` are the warnings so far.
        scored_frames: The frames that the teacher will score: those of "train", then the selected unlabelled ones.
        splits: The splits of the result, as yet without the teacher's labels or synthetic objects.
        scorer: The teacher.
    """

    data: Dataset
    scored_frames: Sequence[Frame]
    splits: Mapping[str, Sequence[Frame]]
    scorer: TeacherScorer


def plan_teaching(
    data: Dataset,
    teacher: SegmentationModel,
    footage: PathLike | Iterable[PathLike] = (),
    *,
    mapping: MappingLike | None = None,
    topic: str | None = None,
    corrected: bool | None = None,
    bit_depth: int | None = None,
    teacher_frames: int = MAX_TEACHER_FRAMES,
    limit_footage_only: bool = False,
) -> TeachingPlan:
    """Match the classes and select the frames for `run_teaching`. See `taught` for the other arguments and errors.

    Args:
        limit_footage_only: Use all unlabelled frames of `data`, in addition to `teacher_frames` from `footage`.

    Returns:
        The plan.
    """
    if teacher_frames < 1:
        raise UsageError(f"`teacher_frames` is {teacher_frames}, but must be at least 1.")
    class_mapping = join(teacher.classes.names, data.classes.names, mapping)
    if not class_mapping.matrix.any():
        raise DataError(
            f"None of the teacher's classes ({', '.join(class_mapping.source)}) matches one of the dataset's "
            f"({', '.join(class_mapping.target)}). Match them with `mapping`."
        )
    teacher.data_loader.check_bands(data)
    if footage and data.bands:
        raise UsageError(
            f"`footage` is read as 8-bit RGB, but the dataset has the bands {data.bands}. Put the frames without "
            "masks into the dataset's train/images instead."
        )
    data = data.adapt_to_camera(teacher.camera, corrected)
    classes = transfer_roles(teacher.classes, data.classes, mapping)
    warnings = class_mapping.get_warnings("the teacher", "the dataset")
    warnings += [] if classes.get_role_indices("living") else [NO_LIVING_CLASS_WARNING]

    dataset_frames, footage_frames = list(data.unlabelled_frames), []
    if footage:
        # The footage gets what the dataset leaves of the limit, and at least half of it.
        quota = max(teacher_frames - len(dataset_frames), -(-teacher_frames // 2))
        source = Footage(
            footage, camera=data.camera, without=data, topic=topic, corrected=corrected, bit_depth=bit_depth
        )
        footage_frames = source.cache_frames(
            teacher_frames if limit_footage_only else quota,
            get_writable_cache_directory() / FOOTAGE_DIRECTORY,
        )
        warnings += source.notes
    if not limit_footage_only and len(dataset_frames) > (quota := teacher_frames - len(footage_frames)):
        warnings.append(
            f"The teacher labels {quota} evenly spaced frames of the dataset's {len(dataset_frames)} without a mask. "
            "To use more, raise `teacher_frames`."
        )
        dataset_frames = sample_evenly(dataset_frames, quota)

    labelled_frames, new_frames = data.splits.get("train", ()), [*dataset_frames, *footage_frames]
    if not labelled_frames and not new_frames:
        raise DataError(
            f"{data.root or 'The dataset'} has no frame to train on. Add some, or pass `footage`."
        )
    held_out_keys = (frame.image_key for split in ("val", "test") for frame in data.splits.get(split, ()))
    if leaked_count := len((teacher.trained_on or frozenset()).intersection(held_out_keys)):
        warnings.append(
            f"The teacher was trained on {leaked_count} of the frames in val and test, which inflates the "
            "student's scores."
        )
    splits = dict(data.splits)
    if not splits.get("val"):
        new_frames, held_out = split_held_out(new_frames, [frame.metadata.recording for frame in new_frames])
        splits |= {AGREEMENT: sample_evenly(held_out, _MAX_AGREEMENT_FRAMES)} if held_out else {}
    splits["train"] = [*labelled_frames, *new_frames]
    return TeachingPlan(
        replace(data, classes=classes, notes=warnings, read_unlabelled_frames=tuple),
        [*splits["train"], *splits.get(AGREEMENT, ())],
        splits,
        TeacherScorer(teacher, class_mapping),
    )


def run_teaching(plan: TeachingPlan, select_drawers: DrawerSelector = find_scarce_classes) -> Dataset:
    """Run the teacher, fill in sparse masks and add synthetic objects.

    Args:
        plan: From `plan_teaching`.
        select_drawers: Decides which synthetic objects to paste.

    Returns:
        The result of `taught`.

    Raises:
        DataError: If the teacher predicts none of the dataset's classes.
    """
    progress = tqdm(plan.scored_frames, "Teacher", leave=False, delay=1, disable=None, unit="frame")
    scored = {frame: plan.scorer.attach_scores(frame) for frame in progress}
    splits = {
        split: [scored[frame] for frame in frames] if split in ("train", AGREEMENT) else frames
        for split, frames in plan.splits.items()
    }
    if not any(frame.pixel_counts[:VOID].any() for frame in splits["train"]):
        raise DataError(
            "The teacher predicts none of the dataset's classes in these frames. Check `mapping`."
        )
    data = filled_in(replace(plan.data, splits=splits), plan.scorer)
    frames, warnings = data.frames("train"), list(data.notes)
    # The synthetic objects have only RGB values.
    if drawers := {} if data.bands else select_drawers(frames, data.classes, plan.scorer):
        warnings.append(
            f"Few frames show {' or '.join(data.classes.names[index] for index in drawers)}, so synthetic ones are "
            "pasted into copies of some frames. Real ones are far more effective: record some."
        )
    splits = {**data.splits, "train": [*frames, *create_pasted_frames(frames, drawers)]}
    return replace(data, splits=splits, notes=warnings)
