"""Import annotation tools' exports as dataset directories."""

from agriseg_tf.data.importers.formats import FORMATS
from agriseg_tf.data.importers.importer import ImportResult, import_dataset

__all__ = ["FORMATS", "ImportResult", "import_dataset"]
