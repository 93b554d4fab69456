"""Training labels where masks are missing: from a teacher model, and by propagating sparse labels."""

from agriseg_tf.teaching.label_propagation import filled_in
from agriseg_tf.teaching.soft_labels import AGREEMENT, derive_student_classes, taught

__all__ = ["AGREEMENT", "derive_student_classes", "filled_in", "taught"]
