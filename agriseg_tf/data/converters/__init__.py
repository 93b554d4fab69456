"""Write a dataset, or predictions with their images, in the formats of other annotation and training tools."""

from agriseg_tf.data.converters.converter import FORMATS, ConversionResult, convert_dataset

__all__ = ["FORMATS", "ConversionResult", "convert_dataset"]
